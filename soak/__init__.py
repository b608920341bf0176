"""Checks too long for the test suite: the soak, ThreadSanitizer and ten times the data."""
