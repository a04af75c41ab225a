"""Questions about a fit, one to a file. Each takes a problem and its solution."""
