"""In front of a stock engine: `rule.py` decides what is sent on, and `proxy.py` sends it."""
