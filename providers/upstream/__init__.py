"""The one door to private names of vLLM and transformers, and to what differs between versions.

The stock path needs `version.py`, `stock/` and what that imports. Every other module is imported by
the part that it serves, so a name that a new vLLM has dropped costs that part alone.
"""
