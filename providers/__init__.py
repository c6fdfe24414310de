"""All that touches vLLM, transformers or Pillow.

A folder imports only from those before it: `upstream`, `loading`, `media`, `render`, `engine`.
"""
