"""The chat templates in TRL's wheel, each with a small tokenizer that has the template's own tokens."""

import os
import re
from pathlib import Path

import trl
from tiny_models import make_tokenizer as byte_level
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, Qwen2Config

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SPECIAL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>')
PLAIN = re.compile(r"</?(?:think|tool_call|arg_key|arg_value|assistant|function_calls)>")
# The tokens at which these models stop. No tokenizer here names them, so the gateway must learn them.
TURN_ENDS = ["</s>", "<|im_end|>", "<|eot_id|>", "<|eot|>", "<｜end▁of▁sentence｜>", "<turn|>", "<|tool_response>"]
TURN_ENDS += ["<|user|>", "<|observation|>", "<|return|>", "<|call|>", "<|content_model_end_sampling|>", "</assistant>"]


def source(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def make_tokenizer(template, tokens=""):
    """`tokens` is a text with further tokens in it."""
    tokenizer = byte_level()
    tokenizer.chat_template = template
    special = sorted(set(SPECIAL.findall(template + tokens)))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": special})
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in sorted(set(PLAIN.findall(template)))])
    return tokenizer


def save_model(tokenizer, folder):
    """Saves the tokenizer with a random model of one layer, and returns the folder."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen2Config(vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.5, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def render(tokenizer, messages, opens_turn=True, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=opens_turn, tokenize=False, **options)


def as_sampled(tokenizer, messages, reply, following, **options):
    """The ids that a model would sample for a reply, with text after them for a sampler that fails to stop."""
    prompt = tokenizer.encode(render(tokenizer, messages, **options))
    text = render(tokenizer, [*messages, reply], opens_turn=False, **options)
    if not text.rstrip().endswith(tuple(TURN_ENDS)):
        # The token that opens the next turn is the one that ends this.
        text += max(TURN_ENDS, key=render(tokenizer, [*messages, reply, following], **options).rfind)
    ids = tokenizer.encode(text + "overrun")
    return ids[len(os.path.commonprefix([prompt, ids])) :]
