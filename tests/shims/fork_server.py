"""Forks Ray's workers from a process that has imported the large libraries, which is most of a small run's time.

Each worker still imports Ray, veRL and the plugin for itself, under its own environment. The process that Ray starts
stays as a stand-in: either of the two ends when the other does. One test of `tim demo` runs without this.
"""

import atexit
import contextlib
import gc
import importlib
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Connection

_DRIVERS = (["-m", "verl.trainer.main_ppo"], ["-m", "tests.runs.stock_main"])
_LIBRARIES = ("tensordict", "transformers.modeling_layers", "peft", "datasets", "fastapi", "aiohttp", "hydra")
_ADDRESS = "TIM_TEST_FORK_SERVER"


def install():
    if sys.platform != "linux":  # elsewhere, system libraries do not survive a fork
        return
    if sys.orig_argv[1:3] in _DRIVERS:
        _start()
    elif _ADDRESS in os.environ and sys.argv[0].endswith("default_worker.py"):
        _stand_in()


def _start():
    for name in _LIBRARIES:
        importlib.import_module(name)
    assert not {"ray", "verl", "tim_plugin"} & sys.modules.keys(), "these read a worker's environment as they load"
    gc.freeze()
    os.environ[_ADDRESS] = os.path.join(os.environ["TIM_TEST_FOLDER"], "fork")
    with socket.create_server(os.environ[_ADDRESS], family=socket.AF_UNIX) as listener:
        driver_gone, held_by_driver = os.pipe()
        if os.fork():
            return
        os.close(held_by_driver)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
        while driver_gone not in select.select([listener, driver_gone], [], [])[0]:
            with listener.accept()[0] as stand_in:
                if not os.fork():
                    listener.close()
                    _work(stand_in)
    os._exit(0)


def _stand_in():
    server = socket.socket(socket.AF_UNIX)
    server.connect(os.environ[_ADDRESS])
    socket.send_fds(server, [b"."], [0, 1, 2])
    worker = Connection(server.detach())
    worker.send((sys.argv, dict(os.environ), os.getcwd()))
    worker.poll(None)
    os._exit(0)


def _work(connection):
    try:
        os.setsid()  # Ray ends a worker's whole process group
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for target, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
            os.dup2(stream, target)
        stand_in = Connection(connection.detach())
        sys.argv, variables, folder = stand_in.recv()
        os.environ.clear()
        os.environ.update(variables)
        os.chdir(folder)
        sys.modules["torch"].seed()
        sys.modules["numpy"].random.seed()
        threading.Thread(target=_end_with, args=[stand_in], daemon=True).start()
        with contextlib.suppress(SystemExit):
            runpy.run_path(sys.argv[0], run_name="__main__")
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _end_with(stand_in):
    stand_in.poll(None)
    os._exit(1)
