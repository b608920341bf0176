"""The check of `columns=`, for every reader of rows."""

from collections.abc import Iterable

from spdl_nodes.engine.errors import describe


def chosen_columns(columns: str | Iterable[str] | None) -> list[str] | None:
    """Return one name or several as a list, in an order that all processes share."""
    if isinstance(columns, set | frozenset):
        columns = sorted(columns, key=str)
    return column_names("columns", [columns] if isinstance(columns, str) else columns)


def column_names(option: str, names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    given = [] if isinstance(names, str | set) or not isinstance(names, Iterable) else list(names)
    if not given or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{option} must be a list of column names, got {describe(names)}")
    if len(set(given)) < len(given):
        twice = next(name for name in given if given.count(name) > 1)
        raise ValueError(f"{option} has {twice!r} twice")
    return list(map(str, given))
