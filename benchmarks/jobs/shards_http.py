"""The `shards` job from a loopback server that waits 30 ms before each answer.

The server is a process of its own on the same cores, and counts towards CPU time and memory.
"""

import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.jobs import images, shards

DELAY_SECONDS = 0.03
SERVERS = []

job = replace(shards.job, title=f"{shards.job.title} over HTTP, 30 ms a request", loaders={})
job.loader("spdl_nodes-folder", imports=shards.OURS)(images.ours)


class SlowToAnswer(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def send_head(self):
        time.sleep(DELAY_SECONDS)
        return super().send_head()

    def copyfile(self, source, outputfile):
        self.connection.sendfile(source)

    def log_message(self, *arguments):
        pass


def served(folder):
    """Return the URL of a new server. It ends with this process, which holds its stdin."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", __name__, str(folder), str(listener.fileno())]
        SERVERS.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
        )
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


@job.loader("spdl_nodes", imports=shards.OURS, convert=shards.tars)
def ours(folder, workers):
    return shards.ours(served(folder), workers)


@job.loader(
    "webdataset-torchcodec", imports=(*images.TORCHCODEC, "webdataset"), convert=shards.tars
)
def webdataset_torchcodec(folder, workers):
    return shards.webdataset_torchcodec(served(folder), workers)


if __name__ == "__main__":
    handler = partial(SlowToAnswer, directory=sys.argv[1])
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler, bind_and_activate=False)
    server.socket = socket.socket(fileno=int(sys.argv[2]))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
