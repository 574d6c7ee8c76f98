"""Starts the commands that this package carries."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent


def _become(command: str) -> None:
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(PACKAGE / "bin" / command, [command, *sys.argv[1:]])


def gateway() -> None:
    _become("rllm-gateway")


def train() -> None:
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        sys.exit("error: rllm-train needs the torch that it was installed with; install rllm-train again")
    torch = Path(found.origin).parent
    # The command finds a torch in its own site-packages by itself.
    if torch.parent != PACKAGE.parent:
        folders = [torch / "lib", torch.parent / "nvidia/cu13/lib", os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
    _become("rllm-train")
