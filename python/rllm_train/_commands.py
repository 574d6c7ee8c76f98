"""Finds and starts the commands that this package carries."""

import importlib.util
import os
import shutil
import signal
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent


def find(command: str) -> str:
    """The package's own command. A checkout has none, and uses the one on the PATH."""
    own = PACKAGE / "bin" / command
    found = str(own) if own.exists() else shutil.which(command)
    if found is None:
        raise FileNotFoundError(f"{command} is neither in this package nor on the PATH")
    return found


def trainer_variables() -> dict[str, str]:
    """The variables with which `rllm-train` finds its libtorch. The small wheel needs none."""
    if not (PACKAGE / "bin/needs-libtorch").exists():
        return {}
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        raise FileNotFoundError("rllm-train needs the torch that it was installed with; install rllm-train again")
    torch = Path(found.origin).parent
    # The command finds a torch in its own site-packages by itself.
    if torch.parent == PACKAGE.parent:
        return {}
    folders = [torch / "lib", torch.parent / "nvidia/cu13/lib", os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(str(folder) for folder in folders if folder)}


def _become(command: str) -> None:
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(PACKAGE / "bin" / command, [command, *sys.argv[1:]])


def gateway() -> None:
    _become("rllm-gateway")


def train() -> None:
    try:
        os.environ.update(trainer_variables())
    except FileNotFoundError as error:
        sys.exit(f"error: {error}")
    _become("rllm-train")
