"""Runs the `rllm-train` command to its end, showing its progress."""

import codecs
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator

SET_PARENT_DEATH_SIGNAL = 1


@contextlib.contextmanager
def relayed_output() -> Iterator[int | None]:
    """Gives a descriptor whose text is shown through `sys.stdout`, or None where that is a real file.

    A notebook shows only what passes through Python.
    """
    if sys.stdout is sys.__stdout__:
        yield None
        return
    reader, writer = os.pipe()
    shown = sys.stdout

    def relay() -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while data := os.read(reader, 1 << 16):
            shown.write(decoder.decode(data))
            shown.flush()
        os.close(reader)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield writer
    finally:
        os.close(writer)
        # A process that a function has left behind may hold the pipe open.
        thread.join(2)


def run(command: list[str], variables: dict[str, str], output: int | None) -> int:
    """Returns the exit status. Ctrl-C is passed on, and is raised once the command has saved and ended."""
    prctl = ctypes.CDLL(None).prctl
    process = subprocess.Popen(
        command,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        # If this process is killed, the run saves and stops.
        preexec_fn=lambda: prctl(SET_PARENT_DEATH_SIGNAL, int(signal.SIGTERM)),
    )
    interruption: BaseException | None = None
    while process.poll() is None:
        try:
            process.wait()
        except BaseException as error:
            interruption = error
            process.send_signal(signal.SIGINT)
    if interruption:
        raise interruption
    return process.returncode
