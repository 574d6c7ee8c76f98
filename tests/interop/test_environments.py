"""Tasks from reasoning-gym, OpenEnv and verifiers get those packages' own rewards."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from harness import BIN, CACHE, EXAMPLES, ROOT, read_jsonl, started, write_jsonl

pytestmark = pytest.mark.usefixtures("only_loopback")
ENVIRONMENTS = Path(__file__).with_name("environments")
PYTHON = f"python.program={CACHE}/frameworks/bin/python"


def replies(run, episode):
    traces = run.traces()
    return [traces[step["id"]]["response_message"]["content"] or "" for step in episode["trajectories"][0]["steps"]]


def test_reasoning_gym_scores_its_tasks_and_holds_others_out(run, script):
    # It gets the sums with a minus wrong.
    agent = script(
        "import re\nchat('x')\n"
        "terms = re.search(r': (.*) =', given['instruction'])[1]\n"
        "print(f'So <answer> {eval(terms) + 7 * (\"-\" in terms)} </answer>.')"
    )
    source = "reasoning-gym:chain_sum?size=16&val_size=16&max_terms=2&max_digits=1"
    run.train(PYTHON, agent=agent, evaluator=None, train_dataset=source, batch_size=16, group_size=2)
    trained, held_out = run.episodes(1), read_jsonl(next(run.output.glob("episodes/val*1.jsonl")))
    questions = [{episode["task"]["instruction"] for episode in episodes} for episodes in (trained, held_out)]
    assert len(questions[0]) == 16 and questions[1] and not questions[0] & questions[1]
    for episode in trained + held_out:
        assert episode["is_correct"] == (episode["reward"] == 1) == (" - " not in episode["task"]["instruction"])


def test_the_openenv_example(run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [CACHE / "openenv/bin/python", ENVIRONMENTS / "countdown_server.py", str(listener.fileno())]
        started.append(subprocess.Popen(command, pass_fds=[listener.fileno()]))
        url = f"ws://127.0.0.1:{listener.getsockname()[1]}/ws"
    rows = write_jsonl(tmp_path / "seeds.jsonl", [{"seed": 2}, {"seed": 3}])
    functions = {"agent": f"{EXAMPLES}/openenv_agent.py:play", "evaluator": f"{EXAMPLES}/openenv_agent.py:score"}
    run.train(f"python.program={CACHE}/openenv/bin/python", train_dataset=rows, env={"OPENENV_URL": url}, **functions)
    for episode in run.episodes(1):
        said = replies(run, episode)
        assert (len(said), len("".join(said))) == (episode["task"]["metadata"]["seed"], episode["reward"])


def test_the_verifiers_example(run, tiny_model, tmp_path):
    settings = {"model.name": tiny_model(), "output": run.output, "data.train_batch_size": 2}
    settings |= {"algorithm.group_size": 2, "data.max_response_length": 8, "local.device": "cpu"}
    command = [CACHE / "verifiers/bin/python", EXAMPLES / "verifiers_agent.py", "long_words"]
    variables = {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": f"{ROOT}/python:{ENVIRONMENTS}", "HOME": tmp_path}
    subprocess.run([*command, *(f"{key}={value}" for key, value in settings.items())], env=variables, check=True)
    assert len(run.episodes(1)) == 4
    for episode in run.episodes(1):
        (said,) = replies(run, episode)
        assert episode["reward"] == len(said.strip()) + 100 * episode["task"]["metadata"]["index"], json.dumps(said)
