"""vLLM's loading, layout and hashing of media, without the work on pixels."""
