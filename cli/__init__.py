"""The `tokenside` command."""
