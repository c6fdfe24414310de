"""The commands that run servers: `serve`, `generate`, `gateway` and `up`."""
