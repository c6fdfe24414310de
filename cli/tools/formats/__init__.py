"""The kinds of file and record in which requests are saved."""
