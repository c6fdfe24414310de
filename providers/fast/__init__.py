"""The fast paths. Each gives the exact answer of the stock path, or steps aside."""
