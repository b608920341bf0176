class CommandError(Exception):
    """A problem that the user can fix. It is shown as one message, with no traceback."""
