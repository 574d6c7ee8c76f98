//! The tensors of a self-attention block.

use anyhow::Result;

use super::lookup::WeightLookup;
use super::names::{in_layer, weight_of};
use super::{LinearShape, ModelConfig};
use crate::layers::{HeadNorms, SelfAttention};
use crate::tensors::Shapes;

const QUERY: &str = "self_attn.q_proj";
const KEY: &str = "self_attn.k_proj";
const VALUE: &str = "self_attn.v_proj";
const OUTPUT: &str = "self_attn.o_proj";
const QUERY_NORM: &str = "self_attn.q_norm";
const KEY_NORM: &str = "self_attn.k_norm";

/// The groups of linears that the fused decoder computes as one product.
pub(super) const FUSED: [&[&str]; 2] = [&[QUERY, KEY, VALUE], &[OUTPUT]];

#[derive(Clone, Copy)]
pub(crate) struct AttentionShape {
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    pub has_head_norms: bool,
    /// Whether the query projection also gives a gate for each head's output.
    pub has_gate: bool,
}

impl AttentionShape {
    pub(super) fn linears(self, config: &ModelConfig, layer: usize) -> Vec<LinearShape> {
        let hidden = config.hidden;
        let query_width = config.heads * config.head_dim;
        let gate_width = if self.has_gate { query_width } else { 0 };
        let kv_width = config.kv_heads * config.head_dim;
        let linear = |module, outputs, inputs, has_bias| LinearShape {
            has_bias,
            ..LinearShape::projection(in_layer(layer, module), outputs, inputs)
        };
        vec![
            linear(QUERY, query_width + gate_width, hidden, self.has_qkv_bias),
            linear(KEY, kv_width, hidden, self.has_qkv_bias),
            linear(VALUE, kv_width, hidden, self.has_qkv_bias),
            linear(OUTPUT, hidden, query_width, self.has_output_bias),
        ]
    }

    pub(super) fn other_tensors(self, config: &ModelConfig, layer: usize) -> Shapes {
        let mut shapes = Shapes::new();
        if self.has_head_norms {
            for norm in [QUERY_NORM, KEY_NORM] {
                shapes.insert(weight_of(&in_layer(layer, norm)), vec![config.head_dim]);
            }
        }
        shapes
    }

    pub(super) fn build(self, weights: &WeightLookup, layer: usize) -> Result<SelfAttention> {
        let linear = |module| weights.linear(&in_layer(layer, module));
        let head_norms = if self.has_head_norms {
            Some(HeadNorms {
                query: weights.norm(&in_layer(layer, QUERY_NORM))?,
                key: weights.norm(&in_layer(layer, KEY_NORM))?,
            })
        } else {
            None
        };
        Ok(SelfAttention {
            query: linear(QUERY)?,
            key: linear(KEY)?,
            value: linear(VALUE)?,
            output: linear(OUTPUT)?,
            head_norms,
            head_dim: weights.config.head_dim,
            has_gate: self.has_gate,
        })
    }
}
