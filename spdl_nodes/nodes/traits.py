"""What an operation declares about itself, so that the rest of a graph can reason about it."""


class Traits:
    """Part of `Operation`. A class sets those that always hold, and its `__init__` the others."""

    #: The name of the chaining method.
    _kind: str
    #: A buffer or a transfer, which the fingerprint leaves out.
    _transparent = False
    #: It resumes by replaying some input, whose batches must therefore keep their size.
    _replays = False
    #: It keeps its inputs' cursors apart, as a list under "inputs" in its own entry.
    _nests = False
    #: Its cursor over a stream is not the one that it has when indexed.
    _has_two_forms = False
    #: It can give one item of its input more than once.
    _repeats = False
    #: It gives something else each epoch.
    _draws = False
    #: Splitting or reordering its input does the same to its output, as for a map or a filter.
    _divisible = False
    #: Each output has the position of the input, or those of the inputs, that it was made from.
    _keeps_positions = False
    #: How many items it gives depends on the data.
    _count_varies = False
    #: Its input's items are typically files, each of which it turns into many items.
    _expands = False
    #: A source that streams many files. Its one input is an indexed node of those files, and a
    #: later `shuffle` or `shard` is put there, if only divisible nodes lie between. For
    #: `strict=False` it defines `_take_over`.
    _streams_files = False
    #: A source that must read its files to know its length, which building should not ask for.
    _scans = False
    #: It gives each rank its own part.
    _splits = False
    #: Its line in a `repr` says where it was added, as a source's does.
    _calls_user = False
