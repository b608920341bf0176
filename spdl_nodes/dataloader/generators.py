"""Random generators whose states can be read, compared, put back and stored as text."""

import base64
import ctypes
import random
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch

#: Each generator's state, by its name.
States = dict[str, bytes]

_WORDS = 624
# A Mersenne Twister's words and its place in them; whether it holds a spare normal, and that.
_TWISTER = struct.Struct(f"<{_WORDS + 1}I?d")
_TWISTER_BYTES = 4 * (_WORDS + 1)
_LARGEST_STATE = 1 << 16


class Generator(Protocol):
    def read(self) -> bytes: ...

    def write(self, state: bytes) -> None: ...

    def was_seeded(self, earlier: bytes) -> bool:
        """Whether it has been seeded anew since it had the state `earlier`."""


class Torch:
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def read(self) -> bytes:
        return self._generator.get_state().numpy().tobytes()

    def write(self, state: bytes) -> None:
        self._generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def has_seed_of(self, state: bytes) -> bool:
        other = torch.Generator(self._generator.device)
        Torch(other).write(state)
        return other.initial_seed() == self._generator.initial_seed()

    def was_seeded(self, earlier: bytes) -> bool:
        fresh = Torch(torch.Generator().manual_seed(self._generator.initial_seed())).read()
        return not self.has_seed_of(earlier) or earlier != self.read() == fresh


class _Twister:
    def read(self) -> bytes:
        raise NotImplementedError

    def was_seeded(self, earlier: bytes) -> bool:
        state = self.read()
        return state != earlier and bool(state) and _TWISTER.unpack(state)[_WORDS] == _WORDS


class _Python(_Twister):
    _last: tuple[Any, bytes] = (None, b"")

    def read(self) -> bytes:
        state, last = random.getstate(), self._last
        if state != last[0]:
            _, words, spare = state
            self._last = last = state, _TWISTER.pack(*words, spare is not None, spare or 0.0)
        return last[1]

    def write(self, state: bytes) -> None:
        *words, has_spare, spare = _TWISTER.unpack(state)
        random.setstate((3, tuple(words), spare if has_spare else None))


class _NumPy(_Twister):
    """NumPy's global generator, unless the user has given it another algorithm."""

    _last = b""

    def read(self) -> bytes:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(bits) is not np.random.MT19937:
            return b""
        # `get_state` takes longer than a small batch does, so look first whether anything moved.
        words = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
        last = self._last
        if not last.startswith(words) or last[_TWISTER_BYTES]:
            state: Any = np.random.get_state()
            self._last = last = words + struct.pack("<?d", *state[3:])
        return last

    def write(self, state: bytes) -> None:
        if state:
            *words, place, has_spare, spare = _TWISTER.unpack(state)
            np.random.set_state(
                ("MT19937", np.array(words, np.uint32), place, int(has_spare), spare)
            )
            self._last = state


class Generators:
    """A set of generators. States for others than its own are ignored."""

    def __init__(self, members: Mapping[str, Generator]) -> None:
        self.members = dict(members)

    def only(self, names: Iterable[str]) -> "Generators":
        return Generators({name: self.members[name] for name in names if name in self.members})

    def read(self) -> States:
        return {name: member.read() for name, member in self.members.items()}

    def write(self, states: States) -> None:
        for name, state in states.items():
            if name in self.members:
                self.members[name].write(state)

    @contextmanager
    def borrowed(self, states: States) -> Iterator[None]:
        """Run a block from `states`, then put all the generators back as they were."""
        theirs = self.read()
        self.write(states)
        try:
            yield
        finally:
            self.write(theirs)


GLOBAL = Generators(
    {"torch": Torch(torch.default_generator), "random": _Python(), "numpy": _NumPy()}
)


def changed(before: States, after: States) -> States:
    """Return the states in `after` that differ from those in `before`."""
    return {name: state for name, state in after.items() if before.get(name) != state}


class Continuation:
    """The global generators as a loaded state had them, for a trainer that has not restored them.

    Without it, a script that seeds at its start would get its first epoch's order again after each
    resume. The trainer's own generators are never moved.
    """

    def __init__(self, states: States) -> None:
        self.states = {name: state for name, state in states.items() if name in GLOBAL.members}
        self.had_torch = "torch" in states
        self._trainers = GLOBAL.only(self.states).read()

    def yield_to_restored(self) -> None:
        self._trainers = GLOBAL.only(self.states).read()
        self.states = changed(self._trainers, self.states)

    def yield_to_seeded(self) -> None:
        """A trainer that seeds a generator for each epoch means the loader to draw from it."""
        for name in list(self.states):
            if GLOBAL.members[name].was_seeded(self._trainers[name]):
                del self.states[name]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        generators = GLOBAL.only(self.states)
        with generators.borrowed(self.states):
            try:
                yield
            finally:
                self.states = generators.read()


def encode(states: States) -> dict[str, str]:
    return {name: _as_text(state) for name, state in states.items()}


@lru_cache(maxsize=512)  # Some trainers ask for the state at every step.
def _as_text(state: bytes) -> str:
    return base64.b64encode(zlib.compress(state, 1)).decode()


def decode(texts: Mapping[str, str]) -> States:
    return {
        name: zlib.decompressobj().decompress(base64.b64decode(text), _LARGEST_STATE)
        for name, text in texts.items()
    }
