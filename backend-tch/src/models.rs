//! The model families that the backend runs, and the decoder that both sampling and training use.
//!
//! A family is a file like `llama.rs`, with an arm in [`ModelConfig::parse`]. It reads
//! `config.json`, and describes each layer by its blocks. Each kind of block has a file that names
//! its tensors.

mod attention;
mod config;
mod decoder;
mod feed_forward;
mod fused;
mod layer;
mod llama;
mod lookup;
mod names;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

pub(crate) use self::config::{LinearRole, LinearShape, ModelConfig};
pub(crate) use self::decoder::Decoder;
pub(crate) use self::feed_forward::FeedForwardShape;
pub(crate) use self::fused::{DecodeInputs, FusedDecoder, place_side_by_side};
pub(crate) use self::layer::{LayerShape, MixerShape, Pass};
pub(crate) use self::lookup::LoraWeights;
pub(crate) use self::names::{
    EMBEDDING, EXPERTS_DOWN, EXPERTS_GATE_AND_UP, HEAD, LoraNames, PEFT_PREFIX, weight_of,
};

impl ModelConfig {
    /// Reads a model's `config.json`. What its family cannot compute is refused by name.
    pub fn parse(json: &Value) -> Result<Self> {
        let model_type = json["model_type"]
            .as_str()
            .context("config.json has no `model_type`")?;
        let parse_family = match model_type {
            "llama" | "qwen2" | "qwen3" | "qwen3_moe" => llama::parse,
            _ => bail!(
                "its type is `{model_type}`; the local backend runs llama, qwen2, qwen3 and qwen3_moe"
            ),
        };
        if let Some(class) = json["architectures"][0].as_str() {
            ensure!(
                class.ends_with("ForCausalLM"),
                "it is a `{class}`, not a causal language model"
            );
        }
        parse_family(model_type, json)
    }
}
