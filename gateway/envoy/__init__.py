"""Envoy's face of the rule in `forwarding/`: its `ExternalProcessor` service."""
