"""The front process: it admits calls, queues them for the workers, and imports no vLLM."""
