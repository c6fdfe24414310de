"""What turns a conversation into a prompt: Jinja, or the encoder of a model family."""
