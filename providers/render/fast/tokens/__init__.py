"""The `tokenizer` fast path: text to IDs, for only the segments that are new."""
