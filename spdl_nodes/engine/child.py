"""The main loop of a worker process. It imports torch only if the user's code does."""

import gc
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from spdl_nodes.engine import lifeline, pickling, probe
from spdl_nodes.engine.channel import Channel
from spdl_nodes.engine.crowding import with_crowding
from spdl_nodes.engine.shared_memory import Mapping
from spdl_nodes.engine.work import Outcome, measured, placed


class Child:
    """What the parent can call: each request is a function of this object and its arguments."""

    def __init__(self, channel: Channel, progress: Any) -> None:
        self._channel, self._progress = channel, progress
        self.cargo: dict[int, Any] = {}
        self._has_unpacked = False

    def unpack(self, token: int, payload: bytes, spans: list[range], segment: int | None) -> None:
        buffers = []
        if segment is not None:
            mapping = self._channel.mapped.pop(segment)
            memory = mapping.array(mapping.size)
            buffers = [memory[span.start : span.stop] for span in spans]
        with nullcontext() if self._has_unpacked else _making_lasting_objects():
            self.cargo[token] = pickling.loads_from_parent(payload, buffers)
        self._has_unpacked = True

    def forget(self, tokens: list[int]) -> None:
        for token in tokens:
            del self.cargo[token]

    def run(self, token: int, keys: Any, seconds: float) -> Any:
        return placed(with_crowding(measured(self.cargo[token], keys, seconds, self._progress)))

    def serve(self) -> None:
        while True:
            try:
                request = self._channel.receive()
            except ConnectionError:
                return
            except Exception as error:
                self._reply(False, error)
                continue
            try:
                reply = True, request[0](self, *request[1:])
            except BaseException as error:
                reply = False, error
            del request  # The parent may reuse its memory once we answer.
            self._reply(*reply)
            del reply

    def _reply(self, succeeded: bool, value: Any) -> None:
        try:
            self._channel.send((succeeded, value))
        except ConnectionError:
            os._exit(0)
        except Exception as error:
            error.add_note("The result could not be pickled, to be sent from the worker process.")
            if isinstance(value, Outcome) and self._progress is not None:
                self._progress[0] = next((n for n, o in enumerate(value.outputs) if _fails(o)), 0)
            self._channel.send((False, error))


@contextmanager
def _making_lasting_objects() -> Iterator[None]:
    """Keep the collector from walking them again and again, a fifth of the time to import torch."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _fails(output: Any) -> bool:
    try:
        pickling.dumps(output)
    except Exception:
        return True
    return False


def main(line: int, connection: int, progress_file: int) -> None:
    lifeline.hold(socket.socket(fileno=line))
    os.set_inheritable(connection, False)
    progress = None
    if progress_file >= 0:
        progress = Mapping(progress_file, 8).array(8).data.cast("q")
        probe.listen(progress_file)
    dumps = partial(pickling.dumps, for_parent=True)
    channel = Channel(socket.socket(fileno=connection), dumps, pickling.loads_from_parent)
    Child(channel, progress).serve()
    os._exit(0)
