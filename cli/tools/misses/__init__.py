"""Why requests miss a prefix cache: what `diff` and `reuse` are made of."""
