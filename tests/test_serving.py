"""A trained model answers ordinary clients, and is evaluated as it was trained."""

import anthropic
import httpx
import openai
import pytest
from harness import Run
from real_templates import make_tokenizer, save_model, source
from tinker_servers import TinkerServer


def test_clients_get_the_trained_model_with_their_own_settings(run, tasks, tmp_path):
    run.train("sampling.val_temperature=0", val_dataset=tasks, lr=0.1)
    trace = next(it for it in run.traces().values() if it["sampling_params"]["temperature"] == 0)
    server = TinkerServer(run.output, tmp_path / "served", "--api-key=tml-k")
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="tml-k")
    assert [model.id for model in client.models.list()] == [str(run.output)]

    request = {"model": "any", "messages": trace["messages"], "max_tokens": 8, "temperature": 0}
    reply = client.chat.completions.create(**request, extra_body={"return_token_ids": True})
    assert (reply.prompt_token_ids, reply.choices[0].token_ids) == (
        trace["prompt_token_ids"],
        trace["completion_token_ids"],
    )
    text = trace["response_message"]["content"]
    assert (
        "".join(it.choices[0].delta.content or "" for it in client.chat.completions.create(**request, stream=True))
        == text
    )
    hot = request | {"temperature": 2, "max_tokens": 3}
    assert len({client.chat.completions.create(**hot, seed=seed).choices[0].message.content for seed in range(3)}) == 3

    response = client.responses.create(model="any", input=trace["messages"], max_output_tokens=8, temperature=0)
    later = client.responses.create(model="any", input="More", previous_response_id=response.id, max_output_tokens=1)
    assert response.output_text == text and later.usage.input_tokens > response.usage.total_tokens
    unstored = client.responses.create(
        model="any", input="More", previous_response_id=response.id, max_output_tokens=1, store=False
    )
    history = [*trace["messages"], {"role": "assistant", "content": text}, {"role": "user", "content": "More"}]
    resent = client.responses.create(model="any", input=history, max_output_tokens=1)
    assert unstored.usage.input_tokens == resent.usage.input_tokens == later.usage.input_tokens
    message = httpx.post(f"{server.url}/v1/messages", json=request, headers={"x-api-key": "tml-k"}).json()
    assert anthropic.types.Message(**message).content[0].text == text

    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()


def test_a_server_without_a_key_keeps_pages_out(server):
    assert httpx.get(f"{server.url}/v1/models").status_code == 200
    assert httpx.get(f"{server.url}/v1/models", headers={"origin": "http://a.example"}).status_code == 403


def test_eval_takes_the_runs_agent_evaluator_and_tasks(run, tasks, tmp_path):
    run.train("sampling.val_temperature=0", val_dataset=tasks, agent="chat")
    again = Run(tmp_path / "again").train("eval", model=run.output)
    assert again.series("val/reward_mean") == run.series("val/reward_mean")
    other = Run(tmp_path / "other").train("eval", model=run.checkpoint(1), evaluator="echo 7")
    assert (other.series("val/reward_mean"), other.series("val/episodes")) == ([7], [10])


def test_what_goes_on_from_a_run_renders_prompts_as_it_did(run, tasks, tmp_path):
    model = save_model(make_tokenizer(source("qwen3")), tmp_path / "model")
    run.train("sampling.chat_template_kwargs.enable_thinking=false", model=model)
    later = Run(tmp_path / "later", **run.flags).train(model=run.output)
    scored = Run(tmp_path / "scored", **run.flags).evaluate(model=run.output, val_dataset=tasks)
    for trace in [*later.traces().values(), *scored.traces().values()]:
        assert trace["metadata"]["chat_template_kwargs"] == {"enable_thinking": False}

    server = TinkerServer(run.output, tmp_path / "served")

    def prompt(**fields):
        request = {"messages": trace["messages"], "max_tokens": 1, "return_token_ids": True, **fields}
        return httpx.post(f"{server.url}/v1/chat/completions", json=request).json()["prompt_token_ids"]

    assert prompt() == trace["prompt_token_ids"]
    assert prompt(reasoning_effort="high") == prompt(chat_template_kwargs={"enable_thinking": True}) != prompt()
