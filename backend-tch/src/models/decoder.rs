//! The decoder of any family: an embedding, the family's layers, a norm and a head.

use anyhow::Result;
use tch::Tensor;

use super::layer::DecoderLayer;
use super::lookup::WeightLookup;
use super::names::{EMBEDDING, FINAL_NORM, HEAD};
use super::{LayerCache, LoraWeights, ModelConfig, Pass};
use crate::layers::rotary::Rotation;
use crate::layers::{AttentionPlan, Embedding, Linear, RecurrencePlan, RmsNorm};
use crate::placement::Placement;
use crate::tensors::Tensors;

pub(crate) struct Decoder {
    pub config: ModelConfig,
    pub placement: Placement,
    pub(super) embedding: Embedding,
    pub(super) layers: Vec<DecoderLayer>,
    pub(super) norm: RmsNorm,
    pub(super) head: Linear,
}

impl Decoder {
    /// Makes a view of the given tensors: it copies none, and gradients reach them.
    pub fn new(
        config: &ModelConfig,
        placement: Placement,
        weights: &Tensors,
        lora: Option<LoraWeights>,
    ) -> Result<Self> {
        let weights = WeightLookup {
            config,
            weights,
            lora,
            kind: placement.kind,
        };
        let mut layers = Vec::new();
        for (index, shape) in config.layer_shapes.iter().enumerate() {
            layers.push(shape.build(&weights, index)?);
        }
        let head_owner = if config.tied { EMBEDDING } else { HEAD };
        Ok(Self {
            config: config.clone(),
            placement,
            embedding: Embedding {
                weight: weights.weight(EMBEDDING)?,
                lora: weights.low_rank(EMBEDDING),
            },
            layers,
            norm: weights.norm(FINAL_NORM)?,
            head: weights.tied_linear(HEAD, head_owner)?,
        })
    }

    /// Lays the decoder out for sampling. Its tensors must not be ones that are being trained.
    pub fn freeze(mut self) -> Result<Self> {
        for layer in &mut self.layers {
            layer.freeze(self.placement.kind)?;
        }
        self.head.freeze(self.placement.kind)?;
        Ok(self)
    }

    /// Prepares a forward pass over tokens that stand at these positions in their sequences.
    pub fn begin_pass(
        &self,
        positions: impl IntoIterator<Item = usize>,
        attention: AttentionPlan,
        recurrence: Option<RecurrencePlan>,
    ) -> Result<Pass> {
        Ok(Pass {
            rotation: Rotation::new(&self.config.rope, positions, self.placement)?,
            attention,
            recurrence,
        })
    }

    /// Maps token ids to `[tokens, hidden]`.
    pub fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let ids = self
            .placement
            .indices(tokens.iter().map(|id| *id as usize))?;
        Ok(self
            .embedding
            .forward(&ids)?
            .f_to_kind(self.placement.kind)?)
    }

    /// Runs one layer on `[tokens, hidden]`, and returns the same shape.
    pub fn layer(
        &self,
        index: usize,
        hidden: &Tensor,
        pass: &Pass,
        cache: Option<LayerCache>,
    ) -> Result<Tensor> {
        self.layers[index].forward(hidden, pass, cache)
    }

    /// Maps the last layer's output, `[tokens, hidden]`, to `[tokens, vocabulary]`.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.norm.forward(hidden)?)
    }
}
