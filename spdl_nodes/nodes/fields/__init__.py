"""`.fields`: its node, the plan that its lists compile to, and what it asks of operations."""
