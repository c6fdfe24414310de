"""The generation service: rendered prompts in, a stream of tokens out."""
