"""Converts a Llama-architecture model with a byte-level tokenizer into an f32 GGUF file."""

import json

import gguf
import torch
from safetensors.torch import load_file


def interleave_rotary_pairs(weight, head_dim):
    """transformers pairs a head's row i with row i + head_dim / 2, and llama.cpp pairs neighbours."""
    within_head = torch.arange(head_dim).view(2, -1).t().flatten()
    return torch.cat([head[within_head] for head in weight.split(head_dim)])


def convert(folder, destination):
    config = json.loads((folder / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    writer = gguf.GGUFWriter(destination, "llama")
    sizes = {
        writer.add_block_count: "num_hidden_layers",
        writer.add_context_length: "max_position_embeddings",
        writer.add_embedding_length: "hidden_size",
        writer.add_feed_forward_length: "intermediate_size",
        writer.add_head_count: "num_attention_heads",
        writer.add_head_count_kv: "num_key_value_heads",
        writer.add_layer_norm_rms_eps: "rms_norm_eps",
        writer.add_rope_freq_base: "rope_theta",
    }
    for add, key in sizes.items():
        add(config[key])

    tokens = {id: (text, gguf.TokenType.NORMAL) for text, id in tokenizer["model"]["vocab"].items()}
    tokens |= {token["id"]: (token["content"], gguf.TokenType.CONTROL) for token in tokenizer["added_tokens"]}
    texts, kinds = zip(*(tokens[id] for id in range(len(tokens))), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)

    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleave_rotary_pairs(weight, config["hidden_size"] // config["num_attention_heads"])
        writer.add_tensor(renamed.get_name(name.removesuffix(".weight")) + ".weight", weight.float().numpy())
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
