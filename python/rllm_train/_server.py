"""Holds a user's function, and gives each of the trainer's connections a worker.

A worker is a fork of this process, so the function's imports are paid for once. It runs one call at a time and
lasts for many, so a call that hangs or crashes takes no other with it. Closing a connection ends its worker.
"""

import codecs
import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from rllm_train import _functions
from rllm_train._functions import Function
from rllm_train._imports import LateImports
from rllm_train._worker import TEMPORARY_FAILURE, SharedWorker, Worker, describe

GRACE_S = 5.0
# How often a process that has closed its output is looked at.
TICK_S = 0.1
KEPT_BYTES = 2 << 10
SHOWN_CHARACTERS = 100_000


@dataclass
class Child:
    pid: int
    connection: socket.socket
    output: int
    tail: bytes = b""
    kill_at: float | None = None


class Echo:
    """Shows what workers print, up to a limit, without the characters that could steer a terminal."""

    def __init__(self, role: str) -> None:
        self.role = role.replace("_", " ")
        self.room = SHOWN_CHARACTERS
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def show(self, data: bytes) -> None:
        if self.room <= 0:
            return
        text = self.decoder.decode(data)[: self.room]
        self.room -= len(text)
        if self.room <= 0:
            text += f"\nThe {self.role} has printed {SHOWN_CHARACTERS:,} characters, and the rest is not shown.\n"
        with contextlib.suppress(OSError):
            os.write(2, "".join(it if it.isprintable() or it in "\n\t" else "?" for it in text).encode())


class Server:
    def __init__(self, function: Function, listener: socket.socket) -> None:
        self.function = function
        self.listener = listener
        self.shared: SharedWorker | None = None
        self.poll = select.poll()
        self.handlers: dict[int, Callable[[], None]] = {}
        # Connections on which the first request has come.
        self.waiting: list[socket.socket] = []
        self.unused: set[socket.socket] = set()
        self.children: dict[int, Child] = {}
        self.echo = Echo(function.role)
        self.imports = LateImports()
        self.is_stopping = False

    def run(self, lifeline: int | None) -> None:
        """Serves until SIGTERM, or until the other end of `lifeline` is closed."""
        signal.signal(signal.SIGTERM, lambda *_: self.stop())
        self.watch(self.listener.fileno(), select.POLLIN, self.accept)
        self.watch(self.imports.reader, select.POLLIN, self.imports.follow)
        if lifeline is not None:
            self.watch(lifeline, select.POLLIN, self.stop)
        while not self.is_stopping:
            self.turn()
        if lifeline is not None:
            self.forget(lifeline)
        for child in self.children.values():
            self.end(child)
        while self.children:
            self.turn()

    def stop(self) -> None:
        self.is_stopping = True

    def watch(self, descriptor: int, events: int, handler: Callable[[], None]) -> None:
        self.poll.register(descriptor, events)
        self.handlers[descriptor] = handler

    def forget(self, descriptor: int) -> None:
        if self.handlers.pop(descriptor, None):
            self.poll.unregister(descriptor)

    def turn(self) -> None:
        # A handler may close a descriptor whose number the next one takes, so all are looked up first.
        ready = [(number, self.handlers[number]) for number, _ in self.poll.poll(TICK_S * 1000)]
        for number, handler in ready:
            if self.handlers.get(number) is handler:
                handler()
        while self.waiting and not self.is_stopping and self.imports.may_fork():
            self.fork(self.waiting.pop(0))
        for child in list(self.children.values()):
            self.look_after(child)

    def accept(self) -> None:
        connection, _ = self.listener.accept()
        greeting = {"is_for_rllm": self.function.is_for_rllm, "file": self.function.file}
        with contextlib.suppress(ConnectionError):
            connection.sendall(json.dumps(greeting).encode() + b"\n")

        def queue() -> None:
            self.forget(connection.fileno())
            self.unused.remove(connection)
            self.start_worker(connection)

        self.unused.add(connection)
        self.watch(connection.fileno(), select.POLLIN, queue)

    def start_worker(self, connection: socket.socket) -> None:
        """The first byte on a connection says whether its worker is a fork or a thread."""
        kind = b""
        with contextlib.suppress(ConnectionError):
            kind = connection.recv(1)
        if kind == b"f":
            self.waiting.append(connection)
        elif kind == b"t":
            self.shared = self.shared or SharedWorker(self.function)
            threading.Thread(target=self.shared.serve, args=[connection], daemon=True).start()
        else:
            connection.close()

    def fork(self, connection: socket.socket) -> None:
        output, their_output = os.pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        # A collection in the worker would otherwise copy every page that holds an object.
        gc.freeze()
        pid = os.fork()
        if pid == 0:
            os.close(output)
            self.become_worker(connection, their_output)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        os.close(their_output)
        os.set_blocking(output, False)
        child = self.children[pid] = Child(pid, connection, output)
        self.watch(output, select.POLLIN, lambda: self.read_output(child))
        # With no event asked for, only a hang-up is reported.
        self.watch(connection.fileno(), 0, lambda: self.end(child))

    def become_worker(self, connection: socket.socket, output: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            for other in [self.listener, *self.waiting, *self.unused]:
                other.close()
            for child in self.children.values():
                child.connection.close()
                os.close(child.output)
            use_output(output)
            # This raises, so that the function's `finally` blocks run.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit("it was asked to end"))
            # Python's own generator is seeded anew in a fork, and NumPy's is not.
            if "numpy.random" in sys.modules:
                sys.modules["numpy.random"].seed()
            self.imports.report()
            Worker(self.function).serve(connection)
        finally:
            os._exit(0)

    def read_output(self, child: Child) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(child.output, 1 << 16)
            if not data:
                self.forget(child.output)
            child.tail = (child.tail + data)[-KEPT_BYTES:]
            self.echo.show(data)

    def end(self, child: Child) -> None:
        self.forget(child.connection.fileno())
        if child.kill_at is None:
            child.kill_at = time.monotonic() + GRACE_S
            signal_group(child.pid, signal.SIGTERM)

    def look_after(self, child: Child) -> None:
        # It is reaped only after the last signal, so that its id cannot have gone to another group.
        has_exited = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        if has_exited or child.kill_at is not None and time.monotonic() > child.kill_at:
            signal_group(child.pid, signal.SIGKILL)
        if not has_exited:
            return
        status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
        self.read_output(child)
        if child.kill_at is None:
            how = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
            error = f"its process ended with {how}; its output ends: {child.tail.decode(errors='replace').strip()}"
            line = json.dumps({"error": error, "retry": status == TEMPORARY_FAILURE, "has_ended": True})
            with contextlib.suppress(OSError):
                child.connection.send(line.encode() + b"\n", socket.MSG_DONTWAIT)
        self.forget(child.connection.fileno())
        self.forget(child.output)
        child.connection.close()
        os.close(child.output)
        del self.children[child.pid]


def signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, number)


def use_output(descriptor: int) -> None:
    """Makes a descriptor stdout and stderr, also where a notebook has put objects of its own."""
    for number in (1, 2):
        os.dup2(descriptor, number)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115


def main() -> None:
    """The trainer starts this with a role and a function's name. Stdin is the listener."""
    role, spec = sys.argv[1:]
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    use_output(2)
    # The user's module may parse the command line as it is imported.
    del sys.argv[1:]
    try:
        function = Function(role, _functions.load(spec))
    except BaseException as error:
        connection, _ = listener.accept()
        connection.sendall(json.dumps({"error": describe(error)}).encode() + b"\n")
        sys.exit(1)
    Server(function, listener).run(None)
    os._exit(0)
