"""Logs one run to W&B. Stdin is a socket, on which each line of JSON gets an empty line back, or an error."""

import json
import socket
from typing import Any

import wandb


def start(details: dict[str, Any]) -> Any:
    project = "".join("-" if letter in "/\\#?%:" else letter for letter in details.pop("project"))
    run = wandb.init(project=project, resume="allow", allow_val_change=True, settings={"console": "off"}, **details)
    # W&B's own counter cannot go back, as a run does that resumes from an earlier checkpoint.
    run.define_metric("*", step_metric="step")
    return run


def main() -> None:
    connection = socket.socket(fileno=0)
    run = None
    for line in connection.makefile("rb"):
        message = json.loads(line)
        try:
            if run is None:
                run = start(message)
            elif "metrics" in message:
                run.log({name: it for name, it in message["metrics"].items() if it is not None and name != "timestamp"})
            else:
                run.finish(exit_code=message["exit_code"])
        except Exception as error:
            connection.sendall(f"{error!r}\n".encode())
            return
        connection.sendall(b"\n")


if __name__ == "__main__":
    main()
