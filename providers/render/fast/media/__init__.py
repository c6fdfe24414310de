"""The `*_layout` fast paths: spans and hashes of media, without pixels or spectrograms."""
