"""One parser for each annotation format."""
