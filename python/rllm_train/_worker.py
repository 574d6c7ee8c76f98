"""Answers the trainer's requests on one connection, one at a time. Each message is a line of JSON."""

import asyncio
import contextlib
import io
import json
import os
import socket
import sys
import threading
import traceback
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import Any, TextIO

from rllm_train import _json
from rllm_train._functions import Function
from rllm_train.types import Retry

TEMPORARY_FAILURE = 75
KEPT_CHARACTERS = 16_000


def describe(error: BaseException) -> str:
    """The end of a traceback, from the user's first frame on."""
    frames = error.__traceback__
    while frames is not None and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).strip()[-KEPT_CHARACTERS:]


def set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def enter(workdir: str) -> None:
    """Moves to a rollout's folder. Imports stay where they were, or they could run what the model wrote."""
    sys.path[:] = [os.path.abspath(folder) for folder in sys.path]
    os.chdir(workdir)
    set_variables({"PWD": workdir, "RLLM_WORKDIR": workdir})


class Recorder(io.TextIOBase):
    """Passes text on, and keeps its end."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.text = ""

    def write(self, text: str) -> int:
        self.text = (self.text + text[-KEPT_CHARACTERS:])[-KEPT_CHARACTERS:]
        return self.stream.write(text)

    def flush(self) -> None:
        self.stream.flush()

    def fileno(self) -> int:
        return self.stream.fileno()


class Worker:
    """It has a process to itself, so a call may change the variables and the streams."""

    def __init__(self, function: Function) -> None:
        self.function = function
        # One loop serves all calls, since a module's async client belongs to the loop that first used it.
        self.loop = asyncio.new_event_loop()

    def serve(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as requests, contextlib.suppress(ConnectionError):
            for line in requests:
                # The trainer has given up on a request that it did not finish.
                if line.endswith(b"\n"):
                    connection.sendall(self.answer(json.loads(line)).encode())

    def answer(self, request: dict[str, Any]) -> str:
        """Two lines: how the call went, and its result."""
        with self.surroundings(request) as printed:
            try:
                result = _json.dumps(self.function.answer(request, self.wait))
                return f"{json.dumps({'printed': printed.text if printed else ''})}\n{result}\n"
            except BaseException as error:
                wants_retry = isinstance(error, Retry) or getattr(error, "code", None) == TEMPORARY_FAILURE
                return json.dumps({"error": f"it raised:\n{describe(error)}", "retry": wants_retry}) + "\n"

    @contextlib.contextmanager
    def surroundings(self, request: dict[str, Any]) -> Iterator[Recorder | None]:
        set_variables(request.get("variables", {}))
        if workdir := (request.get("config") or request.get("episode") or {}).get("workdir"):
            enter(workdir)
        if self.function.role == "agent":
            yield None
            return
        recorder = Recorder(sys.stdout)
        with contextlib.redirect_stdout(recorder):
            yield recorder

    def wait(self, work: Awaitable[Any]) -> Any:
        task = asyncio.ensure_future(work, loop=self.loop)
        try:
            return self.loop.run_until_complete(task)
        finally:
            # After SIGTERM, this lets the coroutine's own `finally` blocks run.
            if task.cancel():
                self.loop.run_until_complete(asyncio.wait([task]))


class SharedWorker(Worker):
    """It serves many connections in threads of one process, whose coroutines share one loop."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    @contextlib.contextmanager
    def surroundings(self, request: dict[str, Any]) -> Iterator[Recorder | None]:
        yield None

    def wait(self, work: Awaitable[Any]) -> Any:
        async def finish() -> Any:
            return await work

        return asyncio.run_coroutine_threadsafe(finish(), self.loop).result()
