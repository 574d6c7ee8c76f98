"""Builds both commands with cargo, and puts them into the wheel. The full one links to the torch that pip fetches."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMMANDS = ("rllm-gateway", "rllm-train")


def libtorch() -> str:
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        raise RuntimeError("building needs torch; let pip isolate the build, or set LIBTORCH")
    return str(Path(found.origin).parent)


def copy_commands(source: Path, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    for command in COMMANDS:
        # Cargo's file is a hard link to one in its cache, which must stay as it is.
        (destination / command).unlink(missing_ok=True)
        if (source / command).exists():
            shutil.copy2(source / command, destination / command)


# hatchling's releases differ in how many type arguments this takes.
class CargoHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if shutil.which("cargo") is None:
            raise RuntimeError("building needs Rust 1.95 and a C++ compiler; see https://rustup.rs")
        root = Path(__file__).parent.parent.resolve()
        target = root / os.environ.get("CARGO_TARGET_DIR", "target")
        variables = {"CARGO_TARGET_DIR": str(target)}
        # As `make build` does, so that the two share what is compiled.
        build = "cargo build --locked --release --workspace --bin rllm-gateway --bin rllm-train"
        if self.config.get("libtorch", True):
            variables["LIBTORCH"] = os.environ.get("LIBTORCH") or libtorch()
            variables["RLLM_INSTALLED_LIBTORCH"] = "$ORIGIN/../../torch"
            build = "cargo build --locked --release --workspace --features local --bins --examples"
            build_data["force_include"][str(root / "python/needs-libtorch")] = "rllm_train/bin/needs-libtorch"

        # A wheel's commands work only once they are installed, so those of `make build` are put back.
        self.scratch = Path(tempfile.mkdtemp())
        copy_commands(target / "release", self.scratch / "earlier")
        try:
            subprocess.run(build.split(), cwd=root, env=os.environ | variables, check=True)
            copy_commands(target / "release", self.scratch)
        finally:
            copy_commands(self.scratch / "earlier", target / "release")
        for command in COMMANDS:
            build_data["force_include"][str(self.scratch / command)] = f"rllm_train/bin/{command}"
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.scratch)
