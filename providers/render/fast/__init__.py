"""The fast paths. Each gives the exact answer of stock vLLM for one stage, or steps aside."""
