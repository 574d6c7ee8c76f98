"""An agent's handle on its rollout's sandbox."""

import asyncio
import json
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class CommandResult:
    """How a command ended, and the last MiB of each of its outputs."""

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool


@dataclass(frozen=True)
class Sandbox:
    """The function itself runs outside. Only what it gives to `run` is isolated."""

    # Where commands start, as they know it.
    workdir: str
    socket_path: str = field(repr=False)

    def run(self, command: str | Sequence[str], *, stdin: str = "", timeout_s: float | None = None) -> CommandResult:
        """Runs a shell script, or a program with its arguments. What it leaves in the background runs on."""
        request = {"command": command if isinstance(command, str) else list(command), "stdin": stdin}
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self.socket_path)
            connection.sendall(json.dumps(request | {"timeout_s": timeout_s}).encode() + b"\n")
            with connection.makefile("rb") as replies:
                reply = json.loads(replies.readline() or '{"error": "the rollout has ended"}')
        if "error" in reply:
            raise OSError(reply["error"])
        return CommandResult(**reply)

    async def arun(
        self, command: str | Sequence[str], *, stdin: str = "", timeout_s: float | None = None
    ) -> CommandResult:
        """The same, for an async agent."""
        return await asyncio.to_thread(self.run, command, stdin=stdin, timeout_s=timeout_s)
