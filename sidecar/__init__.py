"""The render service: a front, a parent that loads the model, and its forked workers."""
