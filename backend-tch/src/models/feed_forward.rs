//! The tensors of a feed-forward block, which is one MLP or a mixture of experts.

use anyhow::{Result, ensure};
use serde_json::Value;
use tch::{Kind, Tensor};

use super::config::read_size;
use super::lookup::WeightLookup;
use super::names::{EXPERTS_DOWN, EXPERTS_GATE_AND_UP, in_layer};
use super::{LinearRole, LinearShape};
use crate::layers::{Experts, Mlp, Moe, SharedExpert, StackedExperts, StackedLinear};

const DENSE: &str = "mlp";
const ROUTER: &str = "mlp.gate";
const SHARED_EXPERT: &str = "mlp.shared_expert";
const SHARED_EXPERT_GATE: &str = "mlp.shared_expert_gate";

/// The groups of linears that the fused decoder computes as one product.
pub(super) const FUSED: [&[&str]; 2] = [&["mlp.gate_proj", "mlp.up_proj"], &["mlp.down_proj"]];

#[derive(Clone, Copy)]
pub(crate) enum FeedForwardShape {
    Dense { intermediate: i64, has_bias: bool },
    Sparse(MoeShape),
}

#[derive(Clone, Copy)]
pub(crate) struct MoeShape {
    pub experts: i64,
    /// How many experts a token goes through.
    pub active: i64,
    /// The width of one expert.
    pub intermediate: i64,
    /// The width of the expert that every token goes through, if there is one.
    pub shared_intermediate: Option<i64>,
    /// Whether the weights of a token's experts are scaled to add up to 1.
    pub normalizes_weights: bool,
}

impl MoeShape {
    /// Reads the settings of a mixture that has no shared expert.
    pub(super) fn parse(json: &Value) -> Result<Self> {
        // `transformers` 5 saves the number under the second name.
        let experts = read_size(json, "num_experts", json["num_local_experts"].as_i64())?;
        let active = read_size(json, "num_experts_per_tok", None)?;
        ensure!(
            active <= experts,
            "its `num_experts_per_tok` is {active}, and it has only {experts} experts"
        );
        Ok(Self {
            experts,
            active,
            intermediate: read_size(json, "moe_intermediate_size", None)?,
            shared_intermediate: None,
            normalizes_weights: json["norm_topk_prob"] == true,
        })
    }

    fn linears(self, hidden: i64, layer: usize) -> Vec<LinearShape> {
        let linear = |module, outputs, inputs, role| LinearShape {
            role,
            ..LinearShape::projection(in_layer(layer, module), outputs, inputs)
        };
        let stacked = LinearRole::Experts(self.experts);
        let mut linears = vec![
            linear(ROUTER, self.experts, hidden, LinearRole::Router),
            linear(EXPERTS_GATE_AND_UP, 2 * self.intermediate, hidden, stacked),
            linear(EXPERTS_DOWN, hidden, self.intermediate, stacked),
        ];
        if let Some(intermediate) = self.shared_intermediate {
            let mlp = in_layer(layer, SHARED_EXPERT);
            linears.extend(mlp_linears(&mlp, hidden, intermediate, false));
            linears.push(linear(
                SHARED_EXPERT_GATE,
                1,
                hidden,
                LinearRole::SharedGate,
            ));
        }
        linears
    }

    fn build(self, weights: &WeightLookup, layer: usize) -> Result<Moe> {
        let stacked = |module| {
            let name = in_layer(layer, module);
            anyhow::Ok(StackedLinear {
                weight: weights.weight(&name)?,
                lora: weights.low_rank(&name),
            })
        };
        let shared = match self.shared_intermediate {
            Some(_) => Some(SharedExpert {
                mlp: build_mlp(weights, &in_layer(layer, SHARED_EXPERT))?,
                gate: weights.linear(&in_layer(layer, SHARED_EXPERT_GATE))?,
            }),
            None => None,
        };
        Ok(Moe {
            router: weights.linear(&in_layer(layer, ROUTER))?,
            active: self.active,
            normalizes_weights: self.normalizes_weights,
            experts: Experts::Stacked(Box::new(StackedExperts {
                gate_and_up: stacked(EXPERTS_GATE_AND_UP)?,
                down: stacked(EXPERTS_DOWN)?,
            })),
            shared,
        })
    }
}

impl FeedForwardShape {
    pub(super) fn linears(self, hidden: i64, layer: usize) -> Vec<LinearShape> {
        match self {
            Self::Dense {
                intermediate,
                has_bias,
            } => mlp_linears(&in_layer(layer, DENSE), hidden, intermediate, has_bias),
            Self::Sparse(moe) => moe.linears(hidden, layer),
        }
    }

    pub(super) fn build(self, weights: &WeightLookup, layer: usize) -> Result<FeedForward> {
        Ok(match self {
            Self::Dense { .. } => {
                FeedForward::Dense(Box::new(build_mlp(weights, &in_layer(layer, DENSE))?))
            }
            Self::Sparse(moe) => FeedForward::Sparse(Box::new(moe.build(weights, layer)?)),
        })
    }
}

fn mlp_linears(mlp: &str, hidden: i64, intermediate: i64, has_bias: bool) -> Vec<LinearShape> {
    let linear = |module, outputs, inputs| LinearShape {
        has_bias,
        ..LinearShape::projection(format!("{mlp}.{module}"), outputs, inputs)
    };
    vec![
        linear("gate_proj", intermediate, hidden),
        linear("up_proj", intermediate, hidden),
        linear("down_proj", hidden, intermediate),
    ]
}

fn build_mlp(weights: &WeightLookup, mlp: &str) -> Result<Mlp> {
    Ok(Mlp {
        gate: weights.linear(&format!("{mlp}.gate_proj"))?,
        up: weights.linear(&format!("{mlp}.up_proj"))?,
        down: weights.linear(&format!("{mlp}.down_proj"))?,
    })
}

pub(super) enum FeedForward {
    Dense(Box<Mlp>),
    Sparse(Box<Moe>),
}

impl FeedForward {
    /// Maps `[tokens, hidden]` to the same shape.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        match self {
            Self::Dense(mlp) => mlp.forward(input),
            Self::Sparse(moe) => moe.forward(input),
        }
    }

    pub fn freeze(&mut self, kind: Kind) -> Result<()> {
        match self {
            Self::Dense(mlp) => mlp.freeze(kind),
            Self::Sparse(moe) => moe.freeze(kind),
        }
    }
}
