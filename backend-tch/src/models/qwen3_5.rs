//! The text part of Qwen3.5, dense or with experts. Most of its layers are Gated DeltaNet. The
//! others are attention with a gated output, in which only a part of each head turns.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::attention::AttentionShape;
use super::config::{Defaults, check_supported, read_layer_count, read_size};
use super::feed_forward::MoeShape;
use super::{FeedForwardShape, LayerShape, MixerShape, ModelConfig, TextPart};
use crate::layers::DeltaNetShape;

/// No size of a DeltaNet block may pass this, so that their products cannot overflow.
const LARGEST_DELTA_NET_SIZE: i64 = 4096;

pub(super) fn parse(model_type: &str, whole: &Value) -> Result<ModelConfig> {
    let (text_part, json) = if model_type.ends_with("_text") {
        (TextPart::Extracted, whole)
    } else {
        (TextPart::Nested, &whole["text_config"])
    };
    ensure!(json.is_object(), "config.json has no `text_config`");
    check_supported(whole)?;
    check_variants(json)?;
    if text_part == TextPart::Nested {
        for key in ["rope_scaling", "rope_parameters"] {
            ensure!(
                whole[key].is_null() || whole[key] == json[key],
                "its `{key}` has no effect outside `text_config`; move it there"
            );
        }
    }

    let feed_forward = if model_type.starts_with("qwen3_5_moe") {
        FeedForwardShape::Sparse(MoeShape {
            shared_intermediate: Some(read_size(json, "shared_expert_intermediate_size", None)?),
            normalizes_weights: true,
            ..MoeShape::parse(json)?
        })
    } else {
        FeedForwardShape::Dense {
            intermediate: read_size(json, "intermediate_size", None)?,
            has_bias: false,
        }
    };
    let mut layers = Vec::new();
    for layer in 0..read_layer_count(json)? {
        layers.push(LayerShape {
            mixer: parse_mixer(json, layer)?,
            feed_forward,
        });
    }

    let defaults = Defaults {
        head_dim: Some(256),
        context: 32768,
        rotary_fraction: 0.25,
    };
    let config = ModelConfig::new(json, layers, defaults)?;
    ensure!(
        config.attention_layers() > 0,
        "it has no `full_attention` layer"
    );
    Ok(ModelConfig {
        // If the two flags disagree, the files show whether there is a head of its own.
        tied: config.tied || whole["tie_word_embeddings"] == true,
        has_centered_norms: true,
        text_part,
        ..config
    })
}

/// These keys select variants of the layers that `transformers` does not compute, and nor do we.
fn check_variants(json: &Value) -> Result<()> {
    let supported = [
        ("attn_output_gate", vec![json!(true)]),
        ("output_gate_type", vec![json!("silu"), json!("swish")]),
        ("norm_topk_prob", vec![json!(true)]),
        ("mlp_only_layers", vec![json!([])]),
    ];
    for (key, values) in supported {
        let value = &json[key];
        ensure!(
            value.is_null() || values.contains(value),
            "its `{key}` is {value}, and only {} is supported",
            values[0]
        );
    }
    Ok(())
}

fn parse_mixer(json: &Value, layer: usize) -> Result<MixerShape> {
    if !is_full_attention(json, layer)? {
        return Ok(MixerShape::DeltaNet(parse_delta_net(json)?));
    }
    let has_bias = json["attention_bias"] == true;
    Ok(MixerShape::Attention(AttentionShape {
        has_qkv_bias: has_bias,
        has_output_bias: has_bias,
        has_head_norms: true,
        has_gate: true,
    }))
}

fn is_full_attention(json: &Value, layer: usize) -> Result<bool> {
    if json["layer_types"].is_null() {
        let interval = read_size(json, "full_attention_interval", Some(4))? as usize;
        return Ok((layer + 1).is_multiple_of(interval));
    }
    let layer_type = json["layer_types"][layer].as_str();
    match layer_type.with_context(|| format!("its `layer_types` lack layer {layer}"))? {
        "full_attention" => Ok(true),
        "linear_attention" => Ok(false),
        other => bail!("its layer type `{other}` is not supported"),
    }
}

fn parse_delta_net(json: &Value) -> Result<DeltaNetShape> {
    let size = |key: &str, default: i64| {
        let size = read_size(json, key, Some(default))?;
        ensure!(size <= LARGEST_DELTA_NET_SIZE, "its `{key}` is {size}");
        Ok(size)
    };
    let shape = DeltaNetShape {
        key_heads: size("linear_num_key_heads", 16)?,
        value_heads: size("linear_num_value_heads", 32)?,
        key_dim: size("linear_key_head_dim", 128)?,
        value_dim: size("linear_value_head_dim", 128)?,
        conv_width: size("linear_conv_kernel_dim", 4)?,
    };
    ensure!(
        shape.value_heads % shape.key_heads == 0,
        "its `linear_num_value_heads` is no multiple of its `linear_num_key_heads`"
    );
    ensure!(
        shape.conv_width >= 2,
        "its `linear_conv_kernel_dim` must be at least 2"
    );
    Ok(shape)
}
