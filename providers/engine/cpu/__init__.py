"""Runs vLLM's engine on a CPU from the PyPI wheel, whose CPU kernels are missing.

It is for trying out and testing. It acts only in a process that selects its platform.
"""
