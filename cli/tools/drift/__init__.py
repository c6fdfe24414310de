"""The parts of `verify`, which finds where a sidecar and an engine differ."""
