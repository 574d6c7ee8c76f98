"""A run for the viewer to show: several turns, two roles, and each task going wrong in a way of its own."""

import http.client
import json
from urllib.parse import urlsplit

from harness import Run, write_jsonl
from programs.letters import letters
from services import Status, serve

# It has more digits than a JavaScript number keeps.
LONG_ANSWER = 7**22
TASKS = [
    {"id": "plain", "question": "Wie lang ist die Straße zur ÉCOLE?", "answer": LONG_ANSWER},
    {"id": "rewrites", "question": "Name the longest river.", "answer": "Nile"},
    {"id": "overflows", "question": "How many orders were late?", "answer": 12},
    {"id": "crashes", "question": "Which customer paid most?", "answer": "Ada"},
    {"id": "retries", "question": "List the empty tables.", "answer": "none"},
]
REWRITTEN = "A summary of what I said."


def chat(url, messages):
    """Returns the reply, or None if the call was refused."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    connection.request("POST", f"{parts.path}/chat/completions", json.dumps({"messages": messages}))
    reply = json.load(connection.getresponse())
    return reply["choices"][0]["message"] if "choices" in reply else None


def make_agent():
    retried = []

    def agent(task, config):
        url = config["base_url"]
        messages = [{"role": "user", "content": task["instruction"]}]
        messages.append(chat(url, messages))
        if task["id"] == "crashes":
            raise KeyError("customers")
        if task["id"] == "retries" and not config["is_validation"] and not retried:
            retried.append(True)
            raise Status(503)
        if task["id"] == "rewrites":
            messages[-1] = {"role": "assistant", "content": REWRITTEN}
        if task["id"] == "overflows":
            chat(url, [*messages, {"role": "user", "content": "row\n" * 1000}])
        reply = chat(url, [*messages, {"role": "user", "content": "Are you sure?"}])
        chat(url.removesuffix("/v1") + "/agents/critic/v1", [{"role": "user", "content": "Rate the answer."}])
        return {"artifacts": {"answer": reply["content"], "query": "SELECT count(*) FROM orders"}}

    return agent


def train(folder, model, *overrides, **flags):
    """The solver's reward is the share of letters in its answer. The critic's is always 0.25, so it learns nothing."""
    tasks = write_jsonl(folder.with_suffix(".jsonl"), TASKS)

    def evaluator(task, episode):
        reward = letters(task, episode)
        return {
            "reward": reward,
            "is_correct": reward > 0.2,
            "reason": f"{reward:.0%} of the answer is letters.",
            "trajectories": {"critic": 0.25},
            "metadata": {"evaluator_output": "ran 3 checks"},
        }

    with serve(make_agent()) as agent_url, serve(evaluator) as evaluator_url:
        programs = {"model": model, "agent": agent_url, "evaluator": evaluator_url}
        sizes = {"batch_size": len(TASKS), "group_size": 4, "max_tokens": 8, "max_steps": 1, "lora_rank": 4}
        run = Run(folder, train_dataset=tasks, val_dataset=tasks, lr=0.01, **programs, **sizes)
        return run.train("training.val_before_train=true", "training.val_freq=1", *overrides, **flags)


def supervised(folder):
    """The folder of a run that has losses, no rewards, no episodes and an empty database."""
    folder.mkdir(parents=True)
    (folder / "run.json").write_text('{"format_version": 1}')
    (folder / "config.yaml").write_text("model:\n  name: missing-model\ntraining:\n  lr: 0.5\n")
    (folder / "traces.db").touch()
    steps = [{"step": step, "loss": 3 / step, "lr": 0.5} for step in range(1, 7)]
    steps[2]["val/loss"] = 1.25
    steps[5]["val/loss"] = 0.75
    write_jsonl(folder / "metrics.jsonl", steps)
    return Run(folder)
