"""Notes every host that a Python socket is pointed at. Ray's, gloo's, ZeroMQ's and uvloop's own sockets are unseen."""

import os
import socket
from pathlib import Path


def install():
    for name in ("bind", "connect", "connect_ex", "sendto"):
        setattr(socket.socket, name, _logged(getattr(socket.socket, name)))


def _logged(method):
    def call(self, *args):
        if self.family in (socket.AF_INET, socket.AF_INET6):
            with Path(os.environ["TIM_TEST_FOLDER"], "sockets.txt").open("a") as log:
                log.write(f"{method.__name__} {args[-1][0]}\n")
        return method(self, *args)

    return call
