"""`rllm-train view` on a free port."""

import subprocess

from harness import TRAIN, started


def view(run, *flags):
    """Returns the page's URL."""
    return view_folders(run.output, *flags)


def view_folders(*arguments, port=0):
    command = [TRAIN, "view", f"--port={port}", *arguments]
    started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    return started[-1].stdout.readline().split()[-1]
