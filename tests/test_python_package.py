"""The package `rllm_train`, as a script or a notebook uses it."""

import os
import signal
import subprocess
import sys
import threading

import pytest
from gateway_process import HELLO
from harness import BIN, PROGRAMS, ROOT, is_running, read_jsonl, started, wait_until
from openai import OpenAI
from programs.functions import chat
from rllm_train import AgentTrainer, GatewayClient, GatewayError, TrainError, build_train_config

ROWS = [{"question": f"Say {n}.", "answer": n} for n in range(4)]


@pytest.fixture
def config(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    sizes = {"group_size": 3, "batch_size": 2, "lora_rank": 4, "max_tokens": 4}
    return build_train_config(
        model_name=tiny_model(), output_dir="run", total_steps=1, overrides=["local.device=cpu"], **sizes
    )


def test_closures_check_train_resume_and_evaluate(config, capsys):
    import datasets

    # Nothing could pickle this.
    lock, bonus = threading.Lock(), 0.5

    def agent(task, config):
        with lock:
            return chat(task.instruction)

    data = {"train_dataset": datasets.Dataset.from_list(ROWS), "val_dataset": iter(ROWS)}
    trainer = AgentTrainer(
        agent_flow=agent, evaluator=lambda task, episode: len(episode.answer) + bonus, config=config, **data
    )
    report = trainer.check()
    assert {finding.topic for finding in report.findings} >= {"agent", "gap"}

    first = trainer.train()
    assert first.checkpoint == first.output / "checkpoints/step-1" and first.metrics["val/accuracy"] == 1
    assert all(episode["reward"] % 1 == bonus for episode in read_jsonl(first.output / "episodes/step-1.jsonl"))
    assert "step   1  reward" in capsys.readouterr().out

    config["training.total_steps"] = 2
    second = trainer.train(resume=True)
    assert [line["step"] for line in second.history] == [1, 2] and second.step == 2
    assert trainer.evaluate(second.checkpoint).metrics["val/episodes"] == len(ROWS)


def test_errors_are_exceptions(config):
    trainer = AgentTrainer(agent_flow=lambda task, config: 1 / 0, evaluator="math", train_dataset=ROWS, config=config)
    with pytest.raises(TrainError, match="ZeroDivisionError"):
        trainer.train()
    config["training.lrr"] = 1
    with pytest.raises(TrainError, match="nearest is `training.lr`"):
        trainer.train()
    with pytest.raises(TypeError, match=r"the evaluator must take \(task, episode\)"):
        AgentTrainer(evaluator=lambda episode: 1)
    with pytest.raises(TypeError, match="row 0 of the dataset"):
        AgentTrainer(agent_flow="chat", train_dataset=[{"picture": object()}]).train()


SCRIPT = """
import sys
from functions import length, solve
from rllm_train import AgentTrainer

settings = {"model": {"name": sys.argv[1], "lora_rank": 4}, "output": "run", "training.total_steps": 10_000}
settings |= {"data.train_batch_size": 1, "data.max_response_length": 2, "algorithm.group_size": 2}
settings |= {"local.device": "cpu"}
rows = [{"question": "q", "answer": 1}]
try:
    AgentTrainer(agent_flow=solve, evaluator=length, train_dataset=rows, config=settings).train()
except KeyboardInterrupt:
    print("interrupted, and torch is", "in" if "torch" in sys.modules else "out")
"""


@pytest.mark.parametrize("how", ["terminal", "notebook", "kill"])
def test_a_stopped_script_leaves_a_checkpoint_and_no_process(config, tiny_model, tmp_path, how):
    variables = os.environ | {"PYTHONPATH": f"{ROOT / 'python'}:{PROGRAMS}"}
    script = subprocess.Popen(
        [sys.executable, "-S", "-c", SCRIPT, tiny_model()],
        env=variables,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    )
    started.append(script)
    wait_until((tmp_path / "run/episodes/step-2.jsonl").exists)
    if how == "terminal":
        os.killpg(script.pid, signal.SIGINT)
    else:
        script.send_signal(signal.SIGINT if how == "notebook" else signal.SIGKILL)
    printed = script.communicate(timeout=60)[0]
    assert "Stopped after step" in printed and printed.endswith("torch is out\n") == (how != "kill")
    assert list(tmp_path.glob("run/checkpoints/step-*"))
    assert not any(line["episodes/agent_errors"] for line in read_jsonl(tmp_path / "run/metrics.jsonl"))
    worker = read_jsonl(tmp_path / "run/episodes/step-1.jsonl")[0]["metadata"]["worker"]
    wait_until(lambda: not is_running(worker), seconds=10)


def test_the_gateways_client(gateway):
    client = GatewayClient(gateway.url)
    session = client.create_session("a/b c", metadata={"team": 1})
    OpenAI(base_url=session.base_url, api_key=session.api_key).chat.completions.create(model="fake", messages=HELLO)
    client.reward(session.uid, True, task_id="t", signals={"speed": 2})
    (episode,) = client.episodes()["episodes"]
    (trace,) = client.traces(session.uid)
    assert (episode["id"], episode["reward"], episode["task"]["id"]) == ("a/b c", 1, "t") and trace["messages"] == HELLO
    with pytest.raises(GatewayError) as refusal:
        client.reward(session.uid, 0)
    assert refusal.value.status == 409
    client.delete(session.uid)
    assert client.sessions() == []
