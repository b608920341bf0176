"""`Node` and the generic operations, one family a file."""
