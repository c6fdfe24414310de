"""An OpenAI-compatible front: renders each request, then generates. It imports no vLLM."""
