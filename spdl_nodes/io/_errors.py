class FormatError(ValueError):
    """The input is damaged, cut off, past a stated limit, or not of the expected format."""
