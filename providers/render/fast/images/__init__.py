"""The `image_layout` fast path: spans and hashes of images, without their pixels."""
