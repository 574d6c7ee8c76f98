//! The model families that the backend runs, and the decoder that both sampling and training use.
//!
//! A family is a file like `llama.rs`, with an arm in [`ModelConfig::parse`]. It reads
//! `config.json`, and describes each layer by its blocks. Each kind of block has a file that names
//! its tensors.

mod attention;
mod config;
mod decoder;
mod delta_net;
mod feed_forward;
mod fused;
mod layer;
mod llama;
mod lookup;
mod names;
mod qwen3_5;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

pub(crate) use self::config::{LinearRole, LinearShape, ModelConfig, TextPart};
pub(crate) use self::decoder::Decoder;
pub(crate) use self::delta_net::stays_in_f32;
pub(crate) use self::feed_forward::FeedForwardShape;
pub(crate) use self::fused::{DecodeInputs, FusedDecoder, place_side_by_side};
pub(crate) use self::layer::{LayerCache, LayerShape, MixerShape, Pass};
pub(crate) use self::lookup::LoraWeights;
pub(crate) use self::names::{
    EMBEDDING, EXPERTS_DOWN, EXPERTS_GATE_AND_UP, HEAD, LoraNames, PEFT_PREFIX, nested, unnested,
    weight_of,
};

impl ModelConfig {
    /// Reads a model's `config.json`. What its family cannot compute is refused by name.
    pub fn parse(json: &Value) -> Result<Self> {
        let model_type = json["model_type"]
            .as_str()
            .context("config.json has no `model_type`")?;
        let parse_family = match model_type {
            "llama" | "qwen2" | "qwen3" | "qwen3_moe" => llama::parse,
            "qwen3_5" | "qwen3_5_text" | "qwen3_5_moe" | "qwen3_5_moe_text" => qwen3_5::parse,
            _ => bail!(
                "its type is `{model_type}`; the local backend runs llama, qwen2, qwen3, \
                 qwen3_moe, qwen3_5 and qwen3_5_moe"
            ),
        };
        if let Some(class) = json["architectures"][0].as_str() {
            let reads_images =
                json["text_config"].is_object() && class.ends_with("ForConditionalGeneration");
            ensure!(
                class.ends_with("ForCausalLM") || reads_images,
                "it is a `{class}`, not a causal language model"
            );
        }
        parse_family(model_type, json)
    }
}
