"""The `template` fast path: for Jinja, and for each family that has an encoder of its own."""
