//! One layer of a decoder. A mixer lets each token see the earlier ones, and a feed-forward block
//! follows. Each of the two has a norm before it, and is added to its input.

use anyhow::{Context, Result, bail};
use tch::{Kind, Tensor};

use super::attention::AttentionShape;
use super::feed_forward::{FeedForward, FeedForwardShape};
use super::lookup::WeightLookup;
use super::names::{in_layer, weight_of};
use super::{LinearShape, ModelConfig, delta_net};
use crate::layers::rotary::Rotation;
use crate::layers::{
    AttentionPlan, CacheWrite, DeltaNet, DeltaNetShape, RecurrencePlan, RecurrentStates, RmsNorm,
    SelfAttention,
};
use crate::tensors::Shapes;

const MIXER_NORM: &str = "input_layernorm";
const FEED_FORWARD_NORM: &str = "post_attention_layernorm";

#[derive(Clone, Copy)]
pub(crate) struct LayerShape {
    pub mixer: MixerShape,
    pub feed_forward: FeedForwardShape,
}

#[derive(Clone, Copy)]
pub(crate) enum MixerShape {
    Attention(AttentionShape),
    DeltaNet(DeltaNetShape),
}

impl LayerShape {
    /// Lists the layer's linears, which are also what LoRA can adapt.
    pub(super) fn linears(self, config: &ModelConfig, layer: usize) -> Vec<LinearShape> {
        let mut linears = match self.mixer {
            MixerShape::Attention(shape) => shape.linears(config, layer),
            MixerShape::DeltaNet(shape) => delta_net::linears(shape, config.hidden, layer),
        };
        linears.extend(self.feed_forward.linears(config.hidden, layer));
        linears
    }

    /// Lists the layer's other tensors, such as the weights of its norms.
    pub(super) fn other_tensors(self, config: &ModelConfig, layer: usize) -> Shapes {
        let mut shapes = match self.mixer {
            MixerShape::Attention(shape) => shape.other_tensors(config, layer),
            MixerShape::DeltaNet(shape) => delta_net::other_tensors(shape, layer),
        };
        for norm in [MIXER_NORM, FEED_FORWARD_NORM] {
            shapes.insert(weight_of(&in_layer(layer, norm)), vec![config.hidden]);
        }
        shapes
    }

    /// Builds the layer from the tensors that the two lists name.
    pub(super) fn build(self, weights: &WeightLookup, layer: usize) -> Result<DecoderLayer> {
        let mixer = match self.mixer {
            MixerShape::Attention(shape) => {
                Mixer::Attention(Box::new(shape.build(weights, layer)?))
            }
            MixerShape::DeltaNet(shape) => {
                Mixer::DeltaNet(Box::new(delta_net::build(shape, weights, layer)?))
            }
        };
        Ok(DecoderLayer {
            mixer_norm: weights.norm(&in_layer(layer, MIXER_NORM))?,
            mixer,
            feed_forward_norm: weights.norm(&in_layer(layer, FEED_FORWARD_NORM))?,
            feed_forward: self.feed_forward.build(weights, layer)?,
        })
    }
}

/// What all layers of one forward pass share.
pub(crate) struct Pass {
    pub(super) rotation: Rotation,
    pub(super) attention: AttentionPlan,
    /// Only a model with recurrent layers has one.
    pub(super) recurrence: Option<RecurrencePlan>,
}

/// What sampling keeps for one layer.
pub(crate) enum LayerCache<'a> {
    KeysValues(CacheWrite<'a>),
    States(&'a mut RecurrentStates),
}

pub(super) struct DecoderLayer {
    pub mixer_norm: RmsNorm,
    pub mixer: Mixer,
    pub feed_forward_norm: RmsNorm,
    pub feed_forward: FeedForward,
}

pub(super) enum Mixer {
    Attention(Box<SelfAttention>),
    DeltaNet(Box<DeltaNet>),
}

impl DecoderLayer {
    /// Maps `[tokens, hidden]` to the same shape. Sampling gives a cache, and training does not.
    pub fn forward(
        &self,
        hidden: &Tensor,
        pass: &Pass,
        cache: Option<LayerCache>,
    ) -> Result<Tensor> {
        let normed = self.mixer_norm.forward(hidden)?;
        let hidden = hidden.f_add(&self.mix(&normed, pass, cache)?)?;
        let normed = self.feed_forward_norm.forward(&hidden)?;
        Ok(hidden.f_add(&self.feed_forward.forward(&normed)?)?)
    }

    fn mix(&self, input: &Tensor, pass: &Pass, cache: Option<LayerCache>) -> Result<Tensor> {
        let recurrence = || {
            let plan = pass.recurrence.as_ref();
            plan.context("the pass has no plan for recurrent layers")
        };
        match (&self.mixer, cache) {
            (Mixer::Attention(attention), None) => {
                attention.forward(input, &pass.rotation, &pass.attention, None)
            }
            (Mixer::Attention(attention), Some(LayerCache::KeysValues(cache))) => {
                attention.forward(input, &pass.rotation, &pass.attention, Some(cache))
            }
            (Mixer::DeltaNet(net), None) => net.forward(input, recurrence()?, None),
            (Mixer::DeltaNet(net), Some(LayerCache::States(states))) => {
                net.forward(input, recurrence()?, Some(states))
            }
            _ => bail!("a layer was given the cache of another kind of layer"),
        }
    }

    /// Lays the layer out for sampling in that precision.
    pub fn freeze(&mut self, kind: Kind) -> Result<()> {
        match &mut self.mixer {
            Mixer::Attention(attention) => attention.freeze(kind)?,
            Mixer::DeltaNet(net) => net.freeze(kind)?,
        }
        self.feed_forward.freeze(kind)
    }
}
