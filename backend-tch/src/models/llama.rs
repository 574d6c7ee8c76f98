//! Llama, and the families that differ from it in details: Qwen2 has biases on its queries, keys
//! and values, and Qwen3 normalizes each head's query and key.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::Value;
use tch::{Kind, Tensor};

use super::config::read_size;
use super::fused::{FusedLayer, Fuser};
use super::{Architecture, DecoderLayer, LinearShape, ModelConfig, Pass, WeightLookup};
use crate::layers::rotary::Rope;
use crate::layers::{CacheWrite, HeadNorms, KeysValues, Mlp, RmsNorm, SelfAttention};
use crate::tensors::Shapes;

const ATTENTION_NORM: &str = "input_layernorm";
const QUERY: &str = "self_attn.q_proj";
const KEY: &str = "self_attn.k_proj";
const VALUE: &str = "self_attn.v_proj";
const OUTPUT: &str = "self_attn.o_proj";
const QUERY_NORM: &str = "self_attn.q_norm";
const KEY_NORM: &str = "self_attn.k_norm";
const MLP_NORM: &str = "post_attention_layernorm";
const GATE: &str = "mlp.gate_proj";
const UP: &str = "mlp.up_proj";
const DOWN: &str = "mlp.down_proj";

fn full_name(layer: usize, module: &str) -> String {
    format!("model.layers.{layer}.{module}")
}

struct Llama {
    has_qkv_bias: bool,
    has_output_bias: bool,
    has_mlp_bias: bool,
    has_head_norms: bool,
}

pub(super) fn parse(model_type: &str, json: &Value) -> Result<ModelConfig> {
    check_supported(json)?;

    let hidden = read_size(json, "hidden_size", None)?;
    let heads = read_size(json, "num_attention_heads", None)?;
    let kv_heads = read_size(json, "num_key_value_heads", Some(heads))?;
    let default_head_dim = if model_type == "qwen3" {
        128
    } else {
        hidden / heads
    };
    let head_dim = read_size(json, "head_dim", Some(default_head_dim))?;
    ensure!(
        heads % kv_heads == 0 && head_dim % 2 == 0,
        "its attention heads do not divide evenly"
    );
    let layers = read_size(json, "num_hidden_layers", None)? as usize;
    ensure!(layers <= 4096, "it has {layers} layers");
    let default_context = if model_type == "llama" { 2048 } else { 32768 };
    let stated_context = read_size(json, "max_position_embeddings", Some(default_context))?;
    ensure!(
        Rope::rotary_fraction(json).is_none_or(|fraction| fraction == 1.0),
        "its partial rotary embedding is not supported"
    );
    let rope = Rope::parse(json, head_dim, stated_context as usize)?;

    let has_attention_bias = json["attention_bias"] == true;
    let architecture = Llama {
        has_qkv_bias: model_type == "qwen2" || has_attention_bias,
        has_output_bias: model_type != "qwen2" && has_attention_bias,
        has_mlp_bias: model_type == "llama" && json["mlp_bias"] == true,
        has_head_norms: model_type == "qwen3",
    };
    Ok(ModelConfig {
        vocabulary: read_size(json, "vocab_size", None)?,
        hidden,
        intermediate: read_size(json, "intermediate_size", None)?,
        layers,
        heads,
        kv_heads,
        head_dim,
        context: rope.context,
        norm_epsilon: json["rms_norm_eps"].as_f64().unwrap_or(1e-6),
        tied: json["tie_word_embeddings"] == true,
        rope,
        architecture: Arc::new(architecture),
    })
}

fn check_supported(json: &Value) -> Result<()> {
    let activation = json["hidden_act"].as_str().unwrap_or("silu");
    ensure!(
        activation == "silu",
        "its activation `{activation}` is not supported"
    );
    ensure!(
        json["quantization_config"].is_null(),
        "it is quantized; use the unquantized model"
    );
    ensure!(
        json["use_sliding_window"] != true,
        "its sliding-window attention is not supported"
    );
    Ok(())
}

impl Architecture for Llama {
    fn linears(&self, config: &ModelConfig, layer: usize) -> Vec<LinearShape> {
        let hidden = config.hidden;
        let query_width = config.heads * config.head_dim;
        let kv_width = config.kv_heads * config.head_dim;
        let linear = |module, outputs, inputs, has_bias| LinearShape {
            name: full_name(layer, module),
            outputs,
            inputs,
            has_bias,
        };
        vec![
            linear(QUERY, query_width, hidden, self.has_qkv_bias),
            linear(KEY, kv_width, hidden, self.has_qkv_bias),
            linear(VALUE, kv_width, hidden, self.has_qkv_bias),
            linear(OUTPUT, hidden, query_width, self.has_output_bias),
            linear(GATE, config.intermediate, hidden, self.has_mlp_bias),
            linear(UP, config.intermediate, hidden, self.has_mlp_bias),
            linear(DOWN, hidden, config.intermediate, self.has_mlp_bias),
        ]
    }

    fn other_tensors(&self, config: &ModelConfig, layer: usize) -> Shapes {
        let weight = |norm| format!("{}.weight", full_name(layer, norm));
        let mut shapes = Shapes::new();
        shapes.insert(weight(ATTENTION_NORM), vec![config.hidden]);
        shapes.insert(weight(MLP_NORM), vec![config.hidden]);
        if self.has_head_norms {
            shapes.insert(weight(QUERY_NORM), vec![config.head_dim]);
            shapes.insert(weight(KEY_NORM), vec![config.head_dim]);
        }
        shapes
    }

    fn layer(
        &self,
        config: &ModelConfig,
        weights: &WeightLookup,
        layer: usize,
    ) -> Result<Box<dyn DecoderLayer>> {
        let linear = |module| weights.linear(&full_name(layer, module));
        let norm = |module| weights.norm(&full_name(layer, module), config.norm_epsilon);
        let head_norms = if self.has_head_norms {
            Some(HeadNorms {
                query: norm(QUERY_NORM)?,
                key: norm(KEY_NORM)?,
            })
        } else {
            None
        };
        Ok(Box::new(LlamaLayer {
            attention_norm: norm(ATTENTION_NORM)?,
            attention: SelfAttention {
                query: linear(QUERY)?,
                key: linear(KEY)?,
                value: linear(VALUE)?,
                output: linear(OUTPUT)?,
                head_norms,
                head_dim: config.head_dim,
            },
            mlp_norm: norm(MLP_NORM)?,
            mlp: Mlp {
                gate: linear(GATE)?,
                up: linear(UP)?,
                down: linear(DOWN)?,
            },
        }))
    }

    fn fused_linears(&self, layer: usize) -> Vec<Vec<String>> {
        let name = |module| full_name(layer, module);
        vec![
            vec![name(QUERY), name(KEY), name(VALUE)],
            vec![name(OUTPUT)],
            vec![name(GATE), name(UP)],
            vec![name(DOWN)],
        ]
    }
}

struct LlamaLayer {
    attention_norm: RmsNorm,
    attention: SelfAttention,
    mlp_norm: RmsNorm,
    mlp: Mlp,
}

impl DecoderLayer for LlamaLayer {
    fn forward(&self, hidden: &Tensor, pass: &Pass, cache: Option<CacheWrite>) -> Result<Tensor> {
        let normed = self.attention_norm.forward(hidden)?;
        let projected = self.attention.project(&normed)?;
        let new = KeysValues {
            keys: pass.rotation.apply(&projected.keys)?,
            values: projected.values,
        };
        let context = match cache {
            Some(cache) => cache.store(new)?,
            None => new,
        };
        // `[tokens, heads * head_dim]`
        let attended = pass
            .attention
            .attend(&pass.rotation.apply(&projected.queries)?, &context)?;
        let hidden = hidden.f_add(&self.attention.output.forward(&attended)?)?;

        let normed = self.mlp_norm.forward(&hidden)?;
        // `[tokens, intermediate]`
        let gated = self.mlp.swiglu(&normed)?;
        Ok(hidden.f_add(&self.mlp.down.forward(&gated)?)?)
    }

    fn freeze(&mut self, kind: Kind) -> Result<()> {
        self.attention.freeze(kind)?;
        self.mlp.freeze(kind)
    }

    fn fuse(&self, fuser: &mut Fuser) -> Result<FusedLayer> {
        let attention = &self.attention;
        Ok(FusedLayer {
            qkv: fuser.linear(&[&attention.query, &attention.key, &attention.value])?,
            output: fuser.linear(&[&attention.output])?,
            gate_and_up: fuser.linear(&[&self.mlp.gate, &self.mlp.up])?,
            down: fuser.linear(&[&self.mlp.down])?,
            head_norms: fuser.head_norms(attention.head_norms.as_ref())?,
            attention_norm: fuser.norm(&self.attention_norm)?,
            mlp_norm: fuser.norm(&self.mlp_norm)?,
        })
    }
}
