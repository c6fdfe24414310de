"""The front for HTTP clients: has each request rendered, then answered. It imports no vLLM."""
