"""Nodes that find data in storage."""
