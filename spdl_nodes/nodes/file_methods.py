"""The chaining methods that open, read, check and save files."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.options import Options, Settings
from spdl_nodes.nodes.root import Root

if TYPE_CHECKING:
    from spdl_nodes.nodes.node import Node
    from spdl_nodes.storage import StorageOptions
    from spdl_nodes.storage.file_work import Opener

    class FetchOptions(Options, StorageOptions, total=False):
        pass


T = TypeVar("T", covariant=True)


class FileMethods(Root[T]):
    """Part of `Node`. Each method is a `map`, and imports its work when it is called."""

    def open_files(self, **options: Unpack[FetchOptions]) -> Node[Any]:
        """Give an open binary file for each path, URL or `File`. Dropping one closes it.

        It takes the options of transforms, and those that docs/storage.md lists.

        >>> next(sn.source([os.devnull]).open_files()).read()
        b''
        """
        opener, rest = _opener(options)
        if not Settings.of(rest).shares_memory():
            raise ValueError("an open file cannot leave its process; use threads, or .read_files()")
        return self._file_map("open_files", opener.open, rest)

    def read_files(self, **options: Unpack[FetchOptions]) -> Node[Any]:
        """Give the bytes of each path, URL, `File` or open file. `workers` download at once.

        It takes the options of transforms, and those that docs/storage.md lists.

        >>> next(sn.source([{"file": os.devnull}]).read_files(key="file"))
        {'file': b''}
        """
        opener, rest = _opener(options)
        return self._file_map("read_files", opener.read, rest)

    def decompress(self, max_bytes: int | None = None, **options: Unpack[Options]) -> Node[Any]:
        """Inflate what is gzip, bz2, xz or zstd by its content, and pass anything else on.

        Bytes or a `File` give bytes, at most `max_bytes`: by default 1 GiB or 100 times their size.
        An open file gives an open file, which has no limit by default.

        >>> import gzip
        >>> list(sn.source([gzip.compress(b"a"), b"b"]).decompress())
        [b'a', b'b']
        """
        from spdl_nodes.storage.file_work import decompressed

        limit = None if max_bytes is None else whole_number("max_bytes", max_bytes)
        return self._file_map("decompress", partial(decompressed, limit), options)

    def check_hash(
        self,
        expected: str | Mapping[Any, str] | Callable[[Any], str],
        algorithm: str = "sha256",
        **options: Unpack[Options],
    ) -> Node[T]:
        """Pass each item on, or raise `FormatError` if its hash is not the expected one.

        An item, or its field `key`, is bytes, a `File`, an open file or `(name, bytes)`. `expected`
        is a hex digest, a function of the whole item, or a dict by path or by the end of the path.

        >>> digests = {"a.txt": "0cc175b9c0f1b6a831c399e269772661"}
        >>> list(sn.source([("docs/a.txt", b"a")]).check_hash(digests, "md5"))
        [('docs/a.txt', b'a')]
        """
        from spdl_nodes.storage.file_work import HashCheck

        check = HashCheck(expected, algorithm, options.pop("key", None))
        return self._file_map("check_hash", check, options)

    def save_files(
        self,
        folder: str | os.PathLike[str],
        filename: Callable[[Any], str | os.PathLike[str]],
        *,
        overwrite: bool = False,
        **options: Unpack[Options],
    ) -> Node[Any]:
        """Write each item, or its field `key`, to `folder/filename(item)`, and give that `File`.

        Items are as for `check_hash`. A file appears whole or not at all. A name that leads out of
        `folder` is an error, and so is an existing file with other content, unless `overwrite`.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     next(sn.source([b"a"]).save_files(folder, bytes.hex)).read()
        b'a'
        """
        from spdl_nodes.storage.file_work import Saver

        saver = Saver(folder, filename, overwrite, options.pop("key", None))
        return self._file_map("save_files", saver, options)

    def _file_map(self, name: str, work: Callable[[Any], Any], options: Options) -> Node[Any]:
        options.setdefault("name", name)
        return self._as_operation().map(work, **options)


def _opener(options: Any) -> tuple[Opener, Options]:
    from spdl_nodes.storage import StorageOptions
    from spdl_nodes.storage.file_work import Opener

    own: Any = {name: options.pop(name) for name in options.keys() & StorageOptions.__annotations__}
    return Opener(own), options
