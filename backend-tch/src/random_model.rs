//! Models of known shapes with seeded random weights, for the benchmark. Their tokens are the
//! words `t0`, `t1`, and so on.

use std::path::Path;

use anyhow::{Result, bail};
use serde_json::{Map, Value, json};
use tch::{Device, Kind, Tensor};

use crate::models::ModelConfig;
use crate::tensors;

const END: &str = "<end>";
const TEMPLATE: &str = "{% for message in messages %}{{ message.content }}<end>{% endfor %}";

struct Shape {
    model_type: &'static str,
    class: &'static str,
    layers: usize,
    hidden: usize,
    intermediate: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    vocabulary: usize,
    tied: bool,
}

fn known_shape(name: &str) -> Result<Shape> {
    Ok(match name {
        "tiny" => Shape {
            model_type: "qwen3",
            class: "Qwen3ForCausalLM",
            layers: 2,
            hidden: 64,
            intermediate: 128,
            heads: 4,
            kv_heads: 2,
            head_dim: 16,
            vocabulary: 16_384,
            tied: true,
        },
        // Its heads are those of real models, so that libtorch picks the same kernels.
        "self-test" => Shape {
            model_type: "qwen3",
            class: "Qwen3ForCausalLM",
            layers: 4,
            hidden: 512,
            intermediate: 1536,
            heads: 8,
            kv_heads: 2,
            head_dim: 128,
            vocabulary: 32_768,
            tied: true,
        },
        "smollm2-135m" => Shape {
            model_type: "llama",
            class: "LlamaForCausalLM",
            layers: 30,
            hidden: 576,
            intermediate: 1536,
            heads: 9,
            kv_heads: 3,
            head_dim: 64,
            vocabulary: 49_152,
            tied: true,
        },
        // Its recurrent layers have the default sizes, apart from what `settings` adds.
        "qwen3.5-0.8b" => Shape {
            model_type: "qwen3_5_text",
            class: "Qwen3_5ForCausalLM",
            layers: 24,
            hidden: 1024,
            intermediate: 3584,
            heads: 8,
            kv_heads: 2,
            head_dim: 256,
            vocabulary: 248_320,
            tied: true,
        },
        "qwen2.5-1.5b" => Shape {
            model_type: "qwen2",
            class: "Qwen2ForCausalLM",
            layers: 28,
            hidden: 1536,
            intermediate: 8960,
            heads: 12,
            kv_heads: 2,
            head_dim: 128,
            vocabulary: 151_936,
            tied: true,
        },
        "qwen3-8b" => Shape {
            model_type: "qwen3",
            class: "Qwen3ForCausalLM",
            layers: 36,
            hidden: 4096,
            intermediate: 12_288,
            heads: 32,
            kv_heads: 8,
            head_dim: 128,
            vocabulary: 151_936,
            tied: false,
        },
        _ => bail!(
            "there is no shape `{name}`; use tiny, smollm2-135m, qwen3.5-0.8b, qwen2.5-1.5b or \
             qwen3-8b"
        ),
    })
}

/// Returns the `config.json` of the shape with that name.
pub(crate) fn settings(name: &str) -> Result<Value> {
    let shape = known_shape(name)?;
    let mut settings = json!({
        "architectures": [shape.class],
        "model_type": shape.model_type,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": shape.tied,
        "max_position_embeddings": 40_960,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "bos_token_id": null,
        "eos_token_id": shape.vocabulary - 1,
    });
    if name == "qwen3.5-0.8b" {
        settings["linear_num_value_heads"] = 16.into();
    }
    Ok(settings)
}

/// Returns how many words the model of that shape has. Its last token is none.
pub fn random_model_words(shape: &str) -> Result<usize> {
    Ok(known_shape(shape)?.vocabulary - 1)
}

/// Writes a model that `transformers` loads too.
pub fn write_random_model(shape: &str, folder: &Path) -> Result<()> {
    // This runs on a thread that ends and takes its OpenMP workers along. With more workers than
    // cores, the engine's would sleep after every operation.
    let written = std::thread::scope(|scope| scope.spawn(|| write(shape, folder)).join());
    written.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn write(shape: &str, folder: &Path) -> Result<()> {
    let settings = settings(shape)?;
    let config = ModelConfig::parse(&settings)?;
    let words = random_model_words(shape)?;
    write_weights(&config, folder)?;
    write_json(folder, "config.json", &settings)?;
    write_tokenizer(words, folder)
}

/// Writes a file for each tensor, so that only one at a time is in memory.
fn write_weights(config: &ModelConfig, folder: &Path) -> Result<()> {
    tch::manual_seed(0);
    let mut files = Map::new();
    for (index, (name, shape)) in config.shapes().into_iter().enumerate() {
        let noise = Tensor::f_randn(&*shape, (Kind::Float, Device::Cpu))?.f_mul_scalar_(0.02)?;
        let mean = if name.ends_with("norm.weight") {
            1.0
        } else {
            0.0
        };
        let tensor = noise.f_add_scalar(mean)?.f_to_kind(Kind::BFloat16)?;
        let file = format!("model-{index}.safetensors");
        tensors::save(&folder.join(&file), &[(name.clone(), tensor)].into())?;
        files.insert(name, file.into());
    }
    let index = json!({"metadata": {}, "weight_map": files});
    write_json(folder, "model.safetensors.index.json", &index)
}

fn write_tokenizer(words: usize, folder: &Path) -> Result<()> {
    let mut vocabulary = Map::new();
    for id in 0..words {
        vocabulary.insert(format!("t{id}"), id.into());
    }
    vocabulary.insert(END.into(), words.into());
    let end = json!({
        "id": words,
        "content": END,
        "special": true,
        "single_word": false,
        "lstrip": false,
        "rstrip": false,
        "normalized": false,
    });
    let tokenizer = json!({
        "added_tokens": [end],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "t0"},
    });
    write_json(folder, "tokenizer.json", &tokenizer)?;

    let settings = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "pad_token": END,
        "chat_template": TEMPLATE,
    });
    write_json(folder, "tokenizer_config.json", &settings)
}

fn write_json(folder: &Path, name: &str, content: &Value) -> Result<()> {
    Ok(std::fs::write(folder.join(name), content.to_string())?)
}
