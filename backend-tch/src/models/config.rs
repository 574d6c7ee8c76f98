//! The settings that every model family has, and the tensors that they imply.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::Architecture;
use crate::kernels::HeadShape;
use crate::layers::rotary::Rope;
use crate::tensors::Shapes;

pub(crate) const EMBEDDING: &str = "model.embed_tokens";
pub(super) const FINAL_NORM: &str = "model.norm";
/// The name of the unembedding, also where it has no weights of its own.
pub(crate) const HEAD: &str = "lm_head";

#[derive(Clone)]
pub(crate) struct ModelConfig {
    pub vocabulary: i64,
    pub hidden: i64,
    pub intermediate: i64,
    pub layers: usize,
    pub heads: i64,
    pub kv_heads: i64,
    pub head_dim: i64,
    /// The most tokens that a sequence may have.
    pub context: usize,
    pub norm_epsilon: f64,
    /// Whether the head uses the embedding's weights.
    pub tied: bool,
    pub rope: Rope,
    pub(super) architecture: Arc<dyn Architecture>,
}

pub(crate) struct LinearShape {
    /// The name of the module, without `.weight` or `.bias`.
    pub name: String,
    pub outputs: i64,
    pub inputs: i64,
    pub has_bias: bool,
}

/// Returns the name of a module's weight.
pub(crate) fn weight_of(module: &str) -> String {
    format!("{module}.weight")
}

/// Reads a size from `config.json`. The default stands in only if the key is missing or null.
pub(super) fn read_size(json: &Value, key: &str, default: Option<i64>) -> Result<i64> {
    let size = if json[key].is_null() {
        default
    } else {
        json[key].as_i64()
    };
    size.filter(|size| (1..=1 << 24).contains(size))
        .with_context(|| format!("config.json has no valid `{key}`"))
}

impl ModelConfig {
    pub fn head_shape(&self) -> HeadShape {
        HeadShape {
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_dim: self.head_dim,
        }
    }

    pub fn suits_flash_attention(&self) -> bool {
        self.head_dim % 8 == 0 && self.head_dim <= 256
    }

    pub fn linears(&self, layer: usize) -> Vec<LinearShape> {
        self.architecture.linears(self, layer)
    }

    /// Lists what LoRA can adapt. The embedding counts as a linear whose input is one-hot.
    pub fn adaptable_modules(&self) -> Vec<LinearShape> {
        let mut modules = vec![LinearShape {
            name: EMBEDDING.into(),
            outputs: self.hidden,
            inputs: self.vocabulary,
            has_bias: false,
        }];
        for layer in 0..self.layers {
            modules.extend(self.linears(layer));
        }
        modules.push(LinearShape {
            name: HEAD.into(),
            outputs: self.vocabulary,
            inputs: self.hidden,
            has_bias: false,
        });
        modules
    }

    /// Lists every tensor of the model.
    pub fn shapes(&self) -> Shapes {
        let mut shapes = Shapes::new();
        shapes.insert(
            format!("{EMBEDDING}.weight"),
            vec![self.vocabulary, self.hidden],
        );
        shapes.insert(format!("{FINAL_NORM}.weight"), vec![self.hidden]);
        if !self.tied {
            shapes.insert(format!("{HEAD}.weight"), vec![self.vocabulary, self.hidden]);
        }
        for layer in 0..self.layers {
            for linear in self.linears(layer) {
                let name = linear.name;
                shapes.insert(
                    format!("{name}.weight"),
                    vec![linear.outputs, linear.inputs],
                );
                if linear.has_bias {
                    shapes.insert(format!("{name}.bias"), vec![linear.outputs]);
                }
            }
            shapes.extend(self.architecture.other_tensors(self, layer));
        }
        shapes
    }

    /// Whether a tensor follows from the rest. Old files store such tensors all the same.
    pub fn is_redundant(&self, tensor: &str) -> bool {
        tensor.ends_with("rotary_emb.inv_freq") || (self.tied && tensor == "lm_head.weight")
    }

    /// Checks that a sequence fits the model's vocabulary and its context.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        if let Some(id) = tokens.iter().find(|id| i64::from(**id) >= self.vocabulary) {
            bail!(
                "token id {id} is outside the model's vocabulary of {}",
                self.vocabulary
            );
        }
        ensure!(
            tokens.len() <= self.context,
            "its {} tokens exceed the model's context of {}",
            tokens.len(),
            self.context
        );
        Ok(())
    }
}
