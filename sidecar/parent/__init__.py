"""The parent process: it loads the models, and forks the workers."""
