"""A worker process: it decodes a call, runs the pipeline, and writes the reply."""
