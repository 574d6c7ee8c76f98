//! The tensors of a Gated DeltaNet block.

use anyhow::Result;
use tch::Kind;

use super::LinearShape;
use super::lookup::WeightLookup;
use super::names::{in_layer, weight_of};
use crate::layers::{DeltaNet, DeltaNetShape, RmsNorm};
use crate::tensors::Shapes;

const QKV: &str = "linear_attn.in_proj_qkv";
const GATE: &str = "linear_attn.in_proj_z";
const STRENGTH: &str = "linear_attn.in_proj_b";
const TIME_STEP: &str = "linear_attn.in_proj_a";
const OUTPUT: &str = "linear_attn.out_proj";
const CONV: &str = "linear_attn.conv1d";
const NORM: &str = "linear_attn.norm";
const TIME_STEP_BIAS: &str = "linear_attn.dt_bias";
const LOG_DECAY_RATE: &str = "linear_attn.A_log";

/// Whether a tensor is in f32 whatever the model's precision. These stand in an exponent, where a
/// rounding error would grow with every token.
pub(crate) fn stays_in_f32(tensor: &str) -> bool {
    tensor.ends_with(TIME_STEP_BIAS) || tensor.ends_with(LOG_DECAY_RATE)
}

pub(super) fn linears(shape: DeltaNetShape, hidden: i64, layer: usize) -> Vec<LinearShape> {
    let linear =
        |module, outputs, inputs| LinearShape::projection(in_layer(layer, module), outputs, inputs);
    vec![
        linear(QKV, shape.channels(), hidden),
        linear(GATE, shape.value_width(), hidden),
        linear(STRENGTH, shape.value_heads, hidden),
        linear(TIME_STEP, shape.value_heads, hidden),
        linear(OUTPUT, hidden, shape.value_width()),
    ]
}

pub(super) fn other_tensors(shape: DeltaNetShape, layer: usize) -> Shapes {
    let weight = |module| weight_of(&in_layer(layer, module));
    Shapes::from([
        (weight(CONV), vec![shape.channels(), 1, shape.conv_width]),
        (weight(NORM), vec![shape.value_dim]),
        (in_layer(layer, TIME_STEP_BIAS), vec![shape.value_heads]),
        (in_layer(layer, LOG_DECAY_RATE), vec![shape.value_heads]),
    ])
}

pub(super) fn build(
    shape: DeltaNetShape,
    weights: &WeightLookup,
    layer: usize,
) -> Result<DeltaNet> {
    let linear = |module| weights.linear(&in_layer(layer, module));
    // Unlike the model's other norms, this one scales by its weight alone.
    let norm = RmsNorm {
        weight: weights.widened_weight(&in_layer(layer, NORM))?,
        epsilon: weights.config.norm_epsilon,
        kind: Kind::Float,
    };
    Ok(DeltaNet {
        shape,
        qkv: linear(QKV)?,
        gate: linear(GATE)?,
        strength: linear(STRENGTH)?,
        time_step: linear(TIME_STEP)?,
        time_step_bias: weights.tensor(&in_layer(layer, TIME_STEP_BIAS))?,
        log_decay_rate: weights.tensor(&in_layer(layer, LOG_DECAY_RATE))?,
        conv: weights.weight(&in_layer(layer, CONV))?,
        norm,
        output: linear(OUTPUT)?,
    })
}
