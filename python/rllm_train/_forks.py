"""Serves the functions that are given to `AgentTrainer` from forks of the user's own process.

A fork has the function with all that it refers to, so closures and a notebook's functions need no pickling.
"""

import contextlib
import os
import resource
import signal
import socket
import sys
import traceback
import warnings
from pathlib import Path
from typing import NoReturn

from rllm_train._functions import Function
from rllm_train._server import Server, use_output


class Servers(contextlib.AbstractContextManager["Servers"]):
    """They end when this is left, or when this process dies."""

    def __init__(self, folder: Path, output: int) -> None:
        self.folder = folder
        self.output = output
        self.lifeline, self.our_end = os.pipe()
        self.pids: list[int] = []

    def start(self, function: Function) -> None:
        with socket.socket(socket.AF_UNIX) as listener, warnings.catch_warnings():
            listener.bind(str(self.folder / function.role))
            listener.listen(4096)
            sys.stdout.flush()
            sys.stderr.flush()
            # A notebook always has threads, about which Python warns at each fork.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
            if pid == 0:
                self._become_server(function, listener)
        self.pids.append(pid)

    def _become_server(self, function: Function, listener: socket.socket) -> NoReturn:
        try:
            # Ctrl-C must reach only the trainer. A function that it interrupted would count as a wrong answer.
            os.setsid()
            os.close(self.our_end)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            use_output(self.output)
            _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
            Server(function, listener).run(self.lifeline)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def __exit__(self, *_: object) -> None:
        os.close(self.our_end)
        os.close(self.lifeline)
        for pid in self.pids:
            # Another fork of this process may hold the lifeline too.
            os.kill(pid, signal.SIGTERM)
            os.waitpid(pid, 0)
