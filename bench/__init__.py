"""Benchmarks. They start their own servers on loopback, and want the machine to themselves."""
