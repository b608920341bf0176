"""Fuzzes the parsers of csrc/formats. `make fuzz` runs it; see docs/parsers.md."""
