"""The generated messages and stubs of the `tokenside.v1` gRPC package."""
