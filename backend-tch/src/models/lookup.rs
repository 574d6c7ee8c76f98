//! Makes layers out of named tensors. It copies none of them, so gradients reach the originals.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use tch::{Kind, Tensor};

use super::ModelConfig;
use super::names::{LoraNames, weight_of};
use crate::layers::{Linear, LowRank, RmsNorm};
use crate::tensors::Tensors;

/// A LoRA adapter's tensors, under PEFT's names.
#[derive(Clone, Copy)]
pub(crate) struct LoraWeights<'a> {
    pub tensors: &'a Tensors,
    /// The scale of each module that is adapted.
    pub scales: &'a BTreeMap<String, f64>,
}

pub(super) struct WeightLookup<'a> {
    pub config: &'a ModelConfig,
    pub weights: &'a Tensors,
    pub lora: Option<LoraWeights<'a>>,
    /// The precision of the activations.
    pub kind: Kind,
}

impl WeightLookup<'_> {
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let tensor = self.weights.get(name).map(Tensor::shallow_clone);
        tensor.with_context(|| format!("the model has no tensor {name}"))
    }

    pub fn weight(&self, module: &str) -> Result<Tensor> {
        self.tensor(&weight_of(module))
    }

    /// Returns a weight in f32. One that is being trained is first rounded as the sampler's copy
    /// is.
    pub fn widened_weight(&self, module: &str) -> Result<Tensor> {
        let rounded = self.weight(module)?.f_to_kind(self.kind)?;
        Ok(rounded.f_to_kind(Kind::Float)?)
    }

    pub fn norm(&self, module: &str) -> Result<RmsNorm> {
        let epsilon = self.config.norm_epsilon;
        if self.config.has_centered_norms {
            // In bf16, adding 1 would round most of a small weight away.
            return Ok(RmsNorm {
                weight: self.widened_weight(module)?.f_add_scalar(1.0)?,
                epsilon,
                kind: Kind::Float,
            });
        }
        Ok(RmsNorm {
            weight: self.weight(module)?,
            epsilon,
            kind: self.kind,
        })
    }

    pub fn linear(&self, module: &str) -> Result<Linear> {
        self.tied_linear(module, module)
    }

    /// Makes a linear with the weight of the module `owner`, but its own bias and adapter.
    pub fn tied_linear(&self, module: &str, owner: &str) -> Result<Linear> {
        let bias = self.weights.get(&format!("{module}.bias"));
        Ok(Linear {
            weight: self.weight(owner)?,
            bias: bias.map(Tensor::shallow_clone),
            lora: self.low_rank(module),
            packed: None,
        })
    }

    pub fn low_rank(&self, module: &str) -> Option<LowRank> {
        let lora = self.lora?;
        let names = LoraNames::of(module);
        Some(LowRank {
            down: lora.tensors.get(&names.down)?.shallow_clone(),
            up: lora.tensors.get(&names.up)?.shallow_clone(),
            scale: *lora.scales.get(module)?,
        })
    }
}
