"""Records calls of native functions, to repeat them on another code path. It loads no torch."""

import hashlib
import io
import pickle
import sys
from importlib import import_module


class _Pickler(pickle.Pickler):
    def reducer_override(self, value):
        return (_view, (bytes(value),)) if isinstance(value, memoryview) else NotImplemented


def _view(data):
    return memoryview(data)


def _dumps(value):
    _Pickler(file := io.BytesIO(), protocol=4).dump(value)
    return file.getvalue()


def record(monkeypatch, module, name, calls):
    """Append each call of the function to `calls`, with its arguments as they were before it."""
    function = getattr(module, name)

    def spy(*arguments):
        calls.append((module.__name__, name, _dumps(arguments)))
        return function(*arguments)

    monkeypatch.setattr(module, name, spy)


def replay(calls):
    """Return a digest of each call's result and of its arguments, which it may have filled."""
    digests = []
    for module, name, pickled in calls:
        arguments = pickle.loads(pickled)
        result = getattr(import_module(module), name)(*arguments)
        digests.append(f"{name}:{hashlib.sha256(_dumps([result, arguments])).hexdigest()}")
    return digests


def main():
    print(import_module("spdl_nodes.io._native_formats").CRC32C)
    print(*replay(pickle.load(sys.stdin.buffer)))
