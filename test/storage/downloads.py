"""What the tests of storage share."""

import random
import traceback

from servers import QUICK

from spdl_nodes.storage import Location, Storage

DATA = random.Random(0).randbytes(300_000)
OTHER = DATA[::-1]
#: Long enough for the cache to download it on a thread.
LARGE = random.Random(1).randbytes(3_500_000)


def storage_for(server, **options):
    return Storage(**{"storage_options": server.options, "retries": QUICK, **options})


def locate(server, name="a.bin", **options):
    return Location(f"{server.url}/{name}", storage_for(server, **options))


def put(server, name, data):
    getattr(server, "put", server.files.__setitem__)(name, data)


def read_exactly(stream, count):
    data = b""
    while len(data) < count:
        data += (piece := stream.read(count - len(data)))
        assert piece
    return data


def all_text(error):
    """What any handler could print, even from a context that is suppressed."""
    if error is None:
        return ""
    own = "".join(traceback.format_exception_only(error)) + repr(error) + repr(vars(error))
    return own + all_text(error.__cause__) + all_text(error.__context__)
