"""The local backend as agents meet it through the gateway."""

import json
import shlex
import subprocess
import sys

import pytest
from harness import EXAMPLES, SMOLLM2, Run, write_jsonl
from langchain_openai import ChatOpenAI
from openai import BadRequestError, OpenAI
from pydantic import BaseModel
from services import serve

ASK = [{"role": "user", "content": "Hello"}]


def train_with(run, agent, *overrides, **flags):
    """Trains with a function of an OpenAI client as the agent."""

    def answer(task, config):
        return {"answer": agent(OpenAI(base_url=config["base_url"], api_key=config["api_key"], max_retries=0))}

    with serve(answer) as url:
        return run.train("workflow.retry_limit=1", "workflow.max_failed_fraction=0", *overrides, agent=url, **flags)


def test_one_seeded_request_gives_the_same_tokens_streamed_and_not(run, tmp_path):
    def streamed(client):
        return "".join(
            it.choices[0].delta.content or ""
            for it in client.chat.completions.create(model="m", messages=ASK, stream=True)
        )

    def whole(client):
        return client.chat.completions.create(model="m", messages=ASK).choices[0].message.content

    runs = [train_with(Run(tmp_path / it.__name__, **run.flags), it, max_tokens=40) for it in (streamed, whole)]
    for one, other in zip(*(it.episodes(1) for it in runs), strict=True):
        (step,), (twin,) = one["trajectories"][0]["steps"], other["trajectories"][0]["steps"]
        assert (one["artifacts"], step["output"], step["response_ids"]) == (
            other["artifacts"],
            twin["output"],
            twin["response_ids"],
        )
        assert step["logprobs"] == pytest.approx(twin["logprobs"], abs=1e-4)


def test_an_agents_fixed_seed_and_zero_temperature_do_not_make_its_rollouts_alike(run):
    def agent(client):
        request = {"seed": 1, "temperature": 0, "top_p": 0.1, "frequency_penalty": 1, "max_tokens": 5}
        return client.chat.completions.create(model="m", messages=ASK, **request).choices[0].message.content

    replies = [tuple(trace["completion_token_ids"]) for trace in train_with(run, agent).traces().values()]
    assert len(set(replies)) == 8 and max(map(len, replies)) == 5
    assert run.metrics[0]["logprob_gap/max_abs"] < 1e-3


class Verdict(BaseModel):
    is_good: bool


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchains_structured_output_is_enforced_and_trained(run, method):
    def agent(client):
        chat = ChatOpenAI(model="m", base_url=str(client.base_url), api_key=client.api_key, max_retries=0)
        assert isinstance(chat.with_structured_output(Verdict, method=method).invoke("Well?"), Verdict)
        return client.chat.completions.create(model="m", messages=ASK, max_tokens=6).choices[0].message.content

    train_with(run, agent, max_tokens=200, batch_size=1)
    (metrics,), traces = run.metrics, run.traces().values()
    constrained = sum(len(it["logprobs"]) for it in traces if "grammar" in it["metadata"])
    assert len(traces) == 2 * 4 and metrics["tokens/constrained"] == constrained > 0
    assert metrics["tokens/trained"] == metrics["tokens/sampled"]
    assert metrics["logprob_gap/max_abs"] < 1e-3


def test_a_real_model_follows_a_schema_with_references_and_a_bad_schema_is_refused(run):
    def agent(client):
        def ask(schema):
            wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
            return (
                client.chat.completions.create(model="m", messages=ASK, response_format=wanted)
                .choices[0]
                .message.content
            )

        with pytest.raises(BadRequestError, match="cannot be enforced"):
            ask({"$ref": "#/nowhere"})
        colour = {"properties": {"c": {"$ref": "#/$defs/colour"}}, "$defs": {"colour": {"enum": ["red", "blé"]}}}
        return ask({"type": "object", **colour, "required": ["c"], "additionalProperties": False})

    train_with(run, agent, model=SMOLLM2, max_tokens=30, batch_size=1, group_size=2)
    assert all(json.loads(episode["artifacts"]["answer"])["c"] in ("red", "blé") for episode in run.episodes(1))


def test_the_shell_and_http_examples_train(run, tmp_path):
    question = 'Say "hi" \\ $(reboot)\nplease'
    flags = {
        **run.flags,
        "train_dataset": write_jsonl(tmp_path / "one.jsonl", [{"question": question}]),
        "batch_size": 1,
    }
    shell = Run(tmp_path / "shell", **flags).train(
        agent=shlex.join([str(EXAMPLES / "shell_agent.sh"), "{instruction}"])
    )
    with subprocess.Popen(
        [sys.executable, EXAMPLES / "http_agent.py", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            served = Run(tmp_path / "served", **flags).train(agent=server.stdout.readline().strip())
        finally:
            server.kill()
    for trained in (shell, served):
        assert [trace["messages"][0]["content"] for trace in trained.traces().values()] == [question] * 4
        assert (trained.metrics[0]["rows/total"], trained.metrics[0]["optimizer/steps"]) == (4, 1)
