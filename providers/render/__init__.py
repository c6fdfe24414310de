"""From a request to its prompts. `pipeline.py` calls the stages, which have a file each."""
