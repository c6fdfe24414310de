"""All that touches vLLM, transformers or Pillow."""
