"""A worker that takes ids, as vLLM's Completions route does, and plays a model by a script."""

import functools

from fake_worker import FakeWorker
from real_templates import TEMPLATES
from tiny_models import make_tokenizer as byte_level
from tokenizers import AddedToken

OWN_TEMPLATES = {
    # The system message is always put into the last turn.
    "moving_system": "{% for message in messages if message.role != 'system' %}<|im_start|>"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ message.content }}<|im_end|>{% endfor %}<|im_start|>"
}
LLAMA_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"]


@functools.cache
def make_tokenizer(template, root):
    """A byte-level tokenizer with one of the real templates that TRL ships and its tokens."""
    tokenizer = byte_level()
    tokenizer.chat_template = OWN_TEMPLATES.get(template) or (TEMPLATES / f"{template}.jinja").read_text()
    if template.startswith("qwen"):
        markup = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in markup])
    elif template.startswith("llama"):
        special = {"bos_token": LLAMA_TOKENS[0], "eos_token": "<|eot_id|>", "extra_special_tokens": LLAMA_TOKENS}
        tokenizer.add_special_tokens(special)
    tokenizer.save_pretrained(root / template)
    return tokenizer, root / template


def tool_call(name="add", arguments='{"b":  2,"a":1}'):
    """Spaced as no client or template would write it."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


# The tokenizer prefers "ab" as one token, and the script samples it as two.
TOOL_TURNS = [
    f"<think>\nA table.\n</think>\n\nI am able.\n{tool_call()}",
    tool_call() + "\n" + tool_call(arguments='{"a":4,"b":4}'),
    "<think>\nStable.\n</think>\n\nAbout 3, probably é🙂",
]


class ScriptedModel(FakeWorker):
    def __init__(self, tokenizer):
        super().__init__()
        self.tokenizer, self.script, self.sampled, self.context = tokenizer, [], [], 1_000_000

    def spell(self, text):
        """Ids for the text, of which "a" and "b" are never one token."""
        pieces = text.replace("ab", "a\0b").split("\0")
        return [id for piece in pieces for id in self.tokenizer.encode(piece, add_special_tokens=False)]

    def payloads(self, request, is_chat):
        assert not is_chat
        reply, stops = self.script.pop(0), request["stop_token_ids"]
        ids = [*(self.spell(reply) if isinstance(reply, str) else reply), self.tokenizer.eos_token_id]
        ids = ids[: next(n for n, id in enumerate(ids) if id in stops) + 1][: request["max_tokens"]]
        self.sampled.append(ids)
        finish = "stop" if ids[-1] in stops else "length"
        groups = [ids[start : start + 3] for start in range(0, len(ids), 3)]
        chunks = [{"token_ids": it, "logprobs": {"token_logprobs": [-id / 1e5 for id in it]}} for it in groups]
        chunks[0]["prompt_token_ids"] = request["prompt"]
        return [{"choices": [{"index": 0, "text": "", **chunk}]} for chunk in [*chunks, {"finish_reason": finish}]]

    def assert_one_row(self, traces):
        """Each trace has the ids that were sampled, and its prompt starts with all of the trace before it."""
        assert not self.script
        assert [trace["completion_token_ids"] for trace in traces] == self.sampled
        assert [trace["logprobs"] for trace in traces] == [[-id / 1e5 for id in ids] for ids in self.sampled]
        for earlier, later in zip(traces, traces[1:], strict=False):
            assert extends(later, earlier), later["metadata"]
        assert not any({"untrainable", "branch"} & trace["metadata"].keys() for trace in traces)


def extends(later, earlier):
    row = earlier["prompt_token_ids"] + earlier["completion_token_ids"]
    return later["prompt_token_ids"][: len(row)] == row
