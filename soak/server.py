"""The tests' loopback HTTP server, made flaky."""

import random
import sys
from collections import deque
from pathlib import Path

from soak.child import Tell

#: Short waits, and so many tries that a run of bad luck never uses them up.
RETRIES = {"times": 30, "backoff": 0.002, "timeout": 0.5}


def serve(tell: Tell, folder: Path, seed: int) -> None:
    sys.path.append(str(Path(__file__).parent.parent / "test"))
    from servers import Fault, Handler, Server

    rng = random.Random(seed)

    def spoil(request: object) -> Fault | None:
        faults = [
            (40, "server errors", Fault(rng.choice([429, 500, 502, 503]))),
            (20, "dropped connections", Fault(reset=True)),
            (100, "dropped connections", Fault(cut=rng.random(), reset=rng.random() < 0.5)),
            (3, "stalls", Fault(cut=rng.choice([None, rng.random()]), stall=True)),
            (837, None, None),
        ]
        [(_, name, fault)] = rng.choices(faults, [weight for weight, *_ in faults])
        if fault:
            tell("count", name=name)
        return fault

    server = Server(folder, Handler)
    server.check, server.requests = spoil, deque(maxlen=0)
    tell("listening", url=server.url)
    server.serve_forever()
