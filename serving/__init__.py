"""What all servers share: listeners, health, access, error mapping, metrics and traces."""
