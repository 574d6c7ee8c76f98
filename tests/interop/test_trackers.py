"""A real MLflow server, and W&B's own library offline, read back what a run logged."""

import json
import os
import socket
import subprocess

import httpx
import pytest
from harness import CACHE, started, wait_until

pytestmark = pytest.mark.usefixtures("only_loopback")
TOOLS = CACHE / "trackers/bin"
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}
READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("my project").experiment_id])
history = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
history = {name: [[it.step, it.value] for it in entries] for name, entries in history.items()}
print(json.dumps({"history": history, "status": run.info.status, "settings": run.data.params}))
"""
READ_WANDB = """
import json, pathlib, struct, sys
from wandb.proto.wandb_internal_pb2 import Record

def records(data):
    position, whole = 7, b""
    while position + 7 <= len(data):
        if -position % 32768 in range(1, 7):
            position += -position % 32768
        length, kind = struct.unpack_from("<HB", data, position + 4)
        whole += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""

ids, lines = set(), []
for path in sorted(pathlib.Path(sys.argv[1]).glob("wandb/offline-run-*/*.wandb")):
    for record in records(path.read_bytes()):
        if record.HasField("run"):
            ids.add(record.run.run_id)
        if record.HasField("history"):
            lines.append({it.key or it.nested_key[0]: json.loads(it.value_json) for it in record.history.item})
print(json.dumps({"ids": list(ids), "lines": lines}))
"""


def read(script, variables, *arguments):
    return json.loads(subprocess.check_output([TOOLS / "python", "-c", script, *arguments], env=os.environ | variables))


def is_up(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def test_mlflow_gets_one_run_though_it_was_down_at_first(run, tasks, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    variables = QUIET | {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"}
    variables["MY_API_KEY"] = "sk-made-up-123456"
    run.flags |= {"project": "my project", "val_dataset": tasks, "evaluator": None}
    run.train("logger=[mlflow]", "evaluator=sh -c 'echo 1' ${oc.env:MY_API_KEY}", env=variables)
    assert "mlflow has not taken the last metrics" in run.result.stderr

    flags = ["--host=127.0.0.1", f"--port={port}", "--workers=1", f"--backend-store-uri=sqlite:///{tmp_path}/m.db"]
    quiet = os.environ | variables | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    started.append(subprocess.Popen([TOOLS / "mlflow", "server", *flags], cwd=tmp_path, env=quiet, process_group=0))
    try:
        wait_until(lambda: is_up(variables["MLFLOW_TRACKING_URI"]), seconds=180, pause=0.5)
        for steps in (2, 3):
            run.train("--resume", max_steps=steps, env=variables)
        logged = read(READ_MLFLOW, variables)
    finally:
        os.killpg(started[-1].pid, 9)
    assert (logged["status"], logged["settings"]["training.lr"]) == ("FINISHED", "0.01")
    assert logged["settings"]["evaluator"] == "sh -c 'echo 1' ${oc.env:MY_API_KEY}"
    for name in {name for line in run.metrics for name in line} - {"step", "timestamp"}:
        wanted = [[line["step"], line[name]] for line in run.metrics if line.get(name) is not None]
        assert sorted(logged["history"].get(name.replace("@", "_at_"), [])) == wanted, name


def test_wandb_gets_one_run_across_a_resume(run, tmp_path):
    variables = QUIET | {"WANDB_MODE": "offline", "HOME": str(tmp_path)}
    run.train("logger=[wandb]", f"python.program={TOOLS / 'python'}", max_steps=2, env=variables)
    run.train("--resume", max_steps=3, env=variables)
    logged = read(READ_WANDB, variables, run.output)
    assert logged["ids"] == [json.loads((run.output / "run.json").read_text())["id"]]
    for ours, theirs in zip(run.metrics, logged["lines"], strict=True):
        assert all(theirs[name] == it for name, it in ours.items() if it is not None and name != "timestamp")
