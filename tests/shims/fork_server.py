"""Forks workers from a process that has imported the large libraries, which is most of a small run's time.

Each still imports Ray, veRL, its engine and the plugin for itself, under its own environment. The process that Ray or
multiprocessing starts stays as a stand-in: either of the two ends when the other does. One test of `tim demo` runs
without this.
"""

import atexit
import contextlib
import fcntl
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

_DRIVERS = {
    "verl.trainer.main_ppo",
    "vllm.entrypoints.openai.api_server",
    "sglang.launch_server",
    "verl.experimental.one_step_off_policy.main_ppo",
    "verl.experimental.fully_async_policy.fully_async_main",
    "dapo.main_dapo",
    "tests.runs.composing_main",
    "tests.runs.stock_main",
    "tests.engines.programs.rollout",
    "tests.engines.programs.sglang_alone",
}
_LIBRARIES = ("tensordict", "transformers.modeling_layers", "peft", "datasets", "fastapi", "aiohttp", "hydra")
_ADDRESS = "TIM_TEST_FORK_SERVER"
_MOST_FILES = 200


def install():
    if sys.platform != "linux":  # elsewhere, system libraries do not survive a fork
        return
    if _DRIVERS.intersection(sys.orig_argv[2:3]):
        _start()
    elif _ADDRESS in os.environ and (sys.argv[0].endswith("default_worker.py") or "--multiprocessing-fork" in sys.argv):
        _stand_in()


def _start():
    for name in _LIBRARIES:
        importlib.import_module(name)
    assert not {"ray", "verl", "tim_plugin"} & sys.modules.keys(), "these read a worker's environment as they load"
    gc.freeze()
    os.environ[_ADDRESS] = os.path.join(os.environ["TIM_TEST_FOLDER"], f"fork{os.getpid()}")
    with socket.create_server(os.environ[_ADDRESS], family=socket.AF_UNIX) as listener:
        driver_gone, held_by_driver = os.pipe()
        if os.fork():
            return
        try:
            os.close(held_by_driver)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
            while driver_gone not in select.select([listener, driver_gone], [], [])[0]:
                with listener.accept()[0] as stand_in:
                    if not os.fork():
                        listener.close()
                        _work(stand_in)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)


def _stand_in():
    files = [int(entry.name) for entry in os.scandir("/proc/self/fd") if os.get_inheritable(int(entry.name))]
    server = socket.socket(socket.AF_UNIX)
    server.connect(os.environ[_ADDRESS])
    socket.send_fds(server, [b"."], files)
    worker = Connection(server.detach())
    worker.send((files, sys.argv, sys.orig_argv, dict(os.environ), os.getcwd()))
    worker.poll(None)
    os._exit(0)


def _work(connection):
    os.setsid()  # Ray ends a worker's whole process group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    received = socket.recv_fds(connection, 1, _MOST_FILES)[1]
    stand_in = Connection(connection.detach())
    files, sys.argv, sys.orig_argv, variables, folder = stand_in.recv()
    # Each file gets the number that it has in the stand-in, so all first move out of the way.
    stand_in = Connection(fcntl.fcntl(stand_in.fileno(), fcntl.F_DUPFD_CLOEXEC, max(files) + 1))
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, max(files) + 1) for each in received]
    for source, target in zip(moved, files, strict=True):
        os.dup2(source, target)
    for each in {*received, *moved} - {*files}:
        os.close(each)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    threading.Thread(target=_end_with, args=[stand_in], daemon=True).start()
    with contextlib.suppress(SystemExit):
        if sys.argv[0] == "-c":
            exec(sys.orig_argv[sys.orig_argv.index("-c") + 1], {})
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    atexit._run_exitfuncs()
    os._exit(0)


def _end_with(stand_in):
    stand_in.poll(None)
    os._exit(1)
