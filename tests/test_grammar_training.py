"""Replies under a grammar, trained again in PyTorch with masks that no grammar engine made."""

import itertools
import json

import pytest
import reference
import torch
from openai import OpenAI
from services import serve
from transformers import AutoTokenizer

ASK = [{"role": "user", "content": "Pick."}]
# Each call has its own schema, and the last has none. All start from one prompt, and so share a row of logits.
CHOICES = [{"colour": ["red", "rose", "green"], "sure": [True, False]}, {"size": [1, 12, 300]}, None]


def response_format(choices):
    properties = {key: {"enum": values} for key, values in choices.items()}
    schema = {"type": "object", "properties": properties, "required": list(choices)}
    return {"type": "json_schema", "json_schema": {"name": "pick", "schema": schema}}


def agent(task, config):
    client = OpenAI(base_url=config["base_url"], api_key=config["api_key"], max_retries=0)
    replies = []
    for choices in CHOICES:
        settings = {"response_format": response_format(choices)} if choices else {"max_tokens": 4}
        replies.append(client.chat.completions.create(model="m", messages=ASK, **settings).choices[0].message.content)
    return {"answer": " ".join(replies)}


def all_replies(choices, tokenizer):
    """The ids of every reply that a schema allows."""
    texts = [json.dumps(dict(zip(choices, values, strict=True))) for values in itertools.product(*choices.values())]
    return [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]


def masked_logprobs(model, tokenizer, trace, temperature):
    prompt, reply = trace["prompt_token_ids"], trace["completion_token_ids"]
    logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0] / temperature
    if wanted := trace["raw_request"].get("response_format"):
        (choices,) = (it for it in CHOICES if it and response_format(it) == wanted)
        allowed = torch.zeros_like(logits, dtype=torch.bool)
        for possible, position in itertools.product(all_replies(choices, tokenizer), range(len(reply))):
            if possible[:position] == reply[:position]:
                allowed[position, possible[position]] = True
        logits = logits.masked_fill(~allowed, -torch.inf)
    return logits.log_softmax(-1)[range(len(reply)), reply]


def test_masked_logprobs_and_their_gradient_are_pytorchs(run):
    temperature = 0.7
    with serve(agent) as url:
        run.train(agent=url, temperature=temperature, max_tokens=60, max_steps=2, save_freq=1, lr=2e-3)
    assert max(run.series("logprob_gap/max_abs")) < 1e-3

    tokenizer = AutoTokenizer.from_pretrained(run.flags["model"])
    model = reference.load(run.flags["model"], run.checkpoint(1))
    calls = [
        (trace, advantage) for group in reference.grpo_groups(run, 2) for traces, advantage in group for trace in traces
    ]
    tokens = sum(len(trace["logprobs"]) for trace, _ in calls)
    gap = 0
    for trace, advantage in calls:
        current, sampled = masked_logprobs(model, tokenizer, trace, temperature), torch.tensor(trace["logprobs"])
        gap = max(gap, (current - sampled).abs().max().item())
        (reference.ppo(current, sampled, advantage).sum() / tokens).backward()
    parameters = reference.trained_parameters(model)
    norm = torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0).item()
    ours = reference.applied_gradient(run.checkpoint(1), run.checkpoint(2))
    error = reference.relative_error(ours, {name: it.grad for name, it in parameters.items()})

    print(f"logprobs {gap:.1e}, gradient {error:.1e}, gap {max(run.series('logprob_gap/max_abs')):.1e}")
    assert gap < 1e-3 and error < 1e-3
    assert run.metrics[1]["grad_norm"] == pytest.approx(norm, rel=1e-3)
    assert run.metrics[1]["tokens/trained"] == tokens
    # Only the first letter or two of a value are the model's choice.
    sizes = [trace for trace, _ in calls if "size" in trace["metadata"].get("grammar", "")]
    assert sizes and all(1 <= sum(it != 0 for it in trace["logprobs"]) <= 2 for trace in sizes)
    assert not any("untrainable" in trace["metadata"] for trace, _ in calls)
