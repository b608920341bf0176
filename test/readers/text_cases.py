"""Reads a text file both ways, which must agree in records and in errors."""

import spdl_nodes as sn


def saved(folder, content, name="data.txt"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def outcome(node):
    """Return the items, the error that has ended them, and the failures that were tolerated."""
    items, error = [], None
    try:
        with node:
            try:
                items.extend(node)
            finally:
                failures = [str(failure.error) for failure in node.failures()]
    except sn.FormatError as raised:
        error = str(raised)
    except sn.PipelineFailure:
        return items, "nothing is left", []
    return items, error, failures


def both(reader, path, *arguments, **options):
    indexed = outcome(reader(path, *arguments, indexed=True, **options))
    streamed = outcome(reader(path, *arguments, indexed=False, **options))
    assert repr(indexed) == repr(streamed)
    return indexed


def read(reader, path, *arguments, **options):
    items, error, failures = both(reader, path, *arguments, **options)
    assert (error, failures) == (None, []), (error, failures)
    return items


def refusal(reader, path, *arguments, **options):
    """Return the error's message, without the file's name, with which it must start."""
    error = both(reader, path, *arguments, **options)[1]
    assert error is not None and error.startswith(f"{path}: "), error
    return error.removeprefix(f"{path}: ")
