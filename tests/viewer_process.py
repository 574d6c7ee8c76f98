"""`rllm-train view` on a free port."""

import subprocess

from harness import TRAIN, started


def view(run, *flags):
    """Returns the page's URL."""
    started.append(subprocess.Popen([TRAIN, "view", run.output, "--port=0", *flags], stdout=subprocess.PIPE, text=True))
    return started[-1].stdout.readline().split()[-1]
