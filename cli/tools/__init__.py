"""The commands that read saved requests: `render`, `diff`, `reuse` and `verify`."""
