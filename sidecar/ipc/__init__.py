"""The messages and channels between the front, the parent and the workers."""
