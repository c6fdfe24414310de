"""The front for HTTP clients and for Envoy. It imports no vLLM.

`generating.py` answers from Tokenside's own generation service. `forwarding/` sends requests on to
a stock vLLM server, and `envoy/` applies the same rule to those that Envoy sends on.
"""
