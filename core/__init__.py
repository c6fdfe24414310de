"""Requests, results, errors, limits and settings: plain Python, with no vLLM and no gRPC."""
