"""How a request's media gets to vLLM: the connector, downloads and image headers."""
