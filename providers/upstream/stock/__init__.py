"""The stock path: vLLM's own routes, called without its HTTP server."""
