"""What makes a start quicker or smaller, and lets several models share a process."""
