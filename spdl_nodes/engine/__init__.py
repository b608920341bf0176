"""The window, pools, seeds and index arithmetic. Nothing here knows a format or a node."""
