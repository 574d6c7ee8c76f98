//! Llama, and the families that differ from it in details: Qwen2 has biases on its queries, keys
//! and values, Qwen3 normalizes each head's query and key, and Qwen3-MoE adds experts to that.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::attention::AttentionShape;
use super::config::{Defaults, read_layer_count, read_size};
use super::feed_forward::MoeShape;
use super::{FeedForwardShape, LayerShape, MixerShape, ModelConfig};
use crate::layers::rotary::Rope;

pub(super) fn parse(model_type: &str, json: &Value) -> Result<ModelConfig> {
    ensure!(
        Rope::rotary_fraction(json).is_none_or(|fraction| fraction == 1.0),
        "its partial rotary embedding is not supported"
    );
    let has_attention_bias = json["attention_bias"] == true;
    let mixer = MixerShape::Attention(AttentionShape {
        has_qkv_bias: model_type == "qwen2" || has_attention_bias,
        has_output_bias: model_type != "qwen2" && has_attention_bias,
        has_head_norms: matches!(model_type, "qwen3" | "qwen3_moe"),
        has_gate: false,
    });

    let mut layers = Vec::new();
    for layer in 0..read_layer_count(json)? {
        let feed_forward = if model_type == "qwen3_moe" && has_experts(json, layer)? {
            FeedForwardShape::Sparse(MoeShape::parse(json)?)
        } else {
            FeedForwardShape::Dense {
                intermediate: read_size(json, "intermediate_size", None)?,
                has_bias: model_type == "llama" && json["mlp_bias"] == true,
            }
        };
        layers.push(LayerShape {
            mixer,
            feed_forward,
        });
    }

    let defaults = Defaults {
        head_dim: (model_type == "qwen3").then_some(128),
        context: if model_type == "llama" { 2048 } else { 32768 },
        rotary_fraction: 1.0,
    };
    ModelConfig::new(json, layers, defaults)
}

/// Qwen3-MoE has experts in every so many layers, apart from those that it lists.
fn has_experts(json: &Value, layer: usize) -> Result<bool> {
    let step = read_size(json, "decoder_sparse_step", Some(1))? as usize;
    let is_listed = match &json["mlp_only_layers"] {
        Value::Null => false,
        listed => {
            let listed = listed.as_array();
            let listed = listed.context("config.json has no valid `mlp_only_layers`")?;
            listed.contains(&layer.into())
        }
    };
    Ok(!is_listed && (layer + 1).is_multiple_of(step))
}
