"""Times what a sandbox adds to a rollout, and runs many at once. Usage: RLLM_TRAIN"""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ONE_BY_ONE = 100
AT_ONCE = 256
PAUSE_S = 10


def evaluate(tasks: int, agent: str, *settings: str) -> tuple[float, list[str]]:
    """Returns the seconds that the whole command took, and the agents' answers. They call no model."""
    with tempfile.TemporaryDirectory() as name, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        Path(name, "tasks.jsonl").write_text('{"question": "q"}\n' * tasks)
        flags = ["--model=m", f"--base-url={url}", "--val-dataset=tasks.jsonl", "--output=run"]
        command = [str(Path(sys.argv[1]).resolve()), "eval", *flags, f"--agent={agent}", "--evaluator=exit-code:true"]
        began = time.monotonic()
        subprocess.run([*command, *settings], cwd=name, check=True, capture_output=True)
        seconds = time.monotonic() - began
        episodes = [json.loads(line) for line in Path(name, "run/episodes/step-0.jsonl").read_text().splitlines()]
    assert [episode["reward"] for episode in episodes] == [1] * tasks
    return seconds, [episode["artifacts"]["answer"] for episode in episodes]


def main() -> None:
    for kind in ["null", "folder", "bubblewrap"]:
        runs = [
            evaluate(ONE_BY_ONE, "echo done", f"sandbox.kind={kind}", "workflow.n_parallel_tasks=1") for _ in range(3)
        ]
        print(f"{kind}: {statistics.median(seconds for seconds, _ in runs) / ONE_BY_ONE * 1000:.1f} ms a rollout")

    seconds, answers = evaluate(AT_ONCE, f"sh -c 'date +%s.%N; sleep {PAUSE_S}'", "sandbox.kind=bubblewrap")
    starts = sorted(map(float, answers))
    together = sum(start < starts[0] + PAUSE_S for start in starts)
    print(f"{together} of {AT_ONCE} ran at once, began within {starts[-1] - starts[0]:.1f} s, and took {seconds:.1f} s")


if __name__ == "__main__":
    main()
