"""Tiny random models of each supported architecture, saved by transformers."""

import copy
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Short enough that the test prompts feel each of the scaling's three bands.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 256}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
HYBRID_EXPERTS = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 48}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
# Each has its `model_type`, and its settings beside the common ones.
ARCHITECTURES = {
    "llama": ("llama", {"rope_parameters": {**LLAMA3_ROPE, "rope_theta": 500.0}}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_yarn": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "qwen3_moe": (
        "qwen3_moe",
        EXPERTS | {"head_dim": 32, "num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True},
    ),
    "qwen3_5": ("qwen3_5", HYBRID | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", HYBRID_EXPERTS),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", HYBRID_EXPERTS | {"rope_parameters": YARN}),
}


def make_tokenizer():
    """Bytes, and the one merge a + b, so that the same text can be sampled in two ways."""
    vocabulary = {token: id for id, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE)


def make_model(architecture, folder, **changes):
    tokenizer = make_tokenizer()
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    model_type, settings = ARCHITECTURES[architecture]
    settings = copy.deepcopy(shape | settings | changes)
    torch.manual_seed(0)
    if model_type in ("qwen3_5", "qwen3_5_moe"):
        is_tied = settings.get("tie_word_embeddings", False)
        config = AutoConfig.for_model(
            model_type, text_config=settings, vision_config=VISION, tie_word_embeddings=is_tied
        )
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Biases start at 0 and norms at 1, where forgetting them would go unnoticed.
            if parameter.dim() == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            # At the start every head forgets within a few tokens, where a wrong state would go unnoticed too.
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-6, 2, len(parameter)))
    model.save_pretrained(folder, max_shard_size="100KB" if architecture == "qwen3" else "1GB")
    tokenizer.save_pretrained(folder)
    if architecture == "llama":
        # As the hub's Llama 3 models have it.
        saved = json.loads((folder / "config.json").read_text())
        del saved["rope_parameters"]
        (folder / "config.json").write_text(json.dumps({**saved, "rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE}))
    return folder
