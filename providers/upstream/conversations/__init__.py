"""vLLM's validation and parsing of messages, run on a few messages at a time."""
