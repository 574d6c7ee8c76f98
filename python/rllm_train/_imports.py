"""Imports in the server what its workers import late, so that later forks have it already.

Libraries such as `openai` import much of themselves only at the first call, which would cost each worker a
good part of a second.
"""

import contextlib
import importlib
import importlib.util
import os
import site
import sys
import sysconfig
import time

# The first worker runs alone until it has imported nothing for a moment, and at most for the longer time.
QUIET_S = 0.3
ALONE_S = 5.0


class LateImports:
    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.writer, False)
        self.unfinished = b""
        self.first_fork: float | None = None
        self.last_import = 0.0

    def may_fork(self) -> bool:
        now = time.monotonic()
        if self.first_fork is None:
            self.first_fork = self.last_import = now
            return True
        return now > self.last_import + QUIET_S or now > self.first_fork + ALONE_S

    def report(self) -> None:
        """Makes this worker tell the server of each module that it imports."""
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        with contextlib.suppress(OSError):
            os.write(self.writer, f"{name}\n".encode())

    def follow(self) -> None:
        *names, self.unfinished = (self.unfinished + os.read(self.reader, 1 << 16)).split(b"\n")
        for name in map(bytes.decode, names):
            # A library also tries modules that are not installed.
            with contextlib.suppress(Exception, SystemExit):
                if name not in sys.modules and is_installed(name):
                    importlib.import_module(name)
        self.last_import = time.monotonic()


def is_installed(name: str) -> bool:
    """Other modules may be a model's own work, or may change during the run."""
    found = importlib.util.find_spec(name.partition(".")[0])
    folders = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    return found is not None and (found.origin or "").startswith(folders) and not name.endswith("__main__")
