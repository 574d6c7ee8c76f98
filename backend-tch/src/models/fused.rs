//! The decoder for one new token of each sequence, on the fused kernels. [`Decoder`] is its plain
//! twin.
//!
//! Its tensors stay where they are from one set of weights to the next, so that CUDA graphs of it
//! stay valid.

use anyhow::{Result, bail};
use tch::{Kind, Tensor};

use super::feed_forward::FeedForward;
use super::layer::{DecoderLayer, Mixer};
use super::names::{in_layer, weight_of};
use super::{Decoder, LayerShape, MixerShape, ModelConfig, attention, feed_forward};
use crate::kernels::{AttentionInputs, HeadNormWeights, Kernels};
use crate::layers::{HeadNorms, KeysValues, Linear, LowRank, RmsNorm, Runs};
use crate::tensors::Tensors;

pub(crate) struct FusedDecoder {
    pub config: ModelConfig,
    kernels: Kernels,
    /// The frequencies and then the attention factor, `[head_dim / 2 + 1]`.
    rope: Tensor,
    /// `[vocabulary, hidden]`
    embedding: Tensor,
    layers: Vec<FusedLayer>,
    /// Every weight of the fields above, in the order in which they were made.
    weights: Vec<Weight>,
}

/// What one decode step reads. Each tensor is `[sequences]`.
pub(crate) struct DecodeInputs {
    /// These are in i64.
    pub tokens: Tensor,
    /// The tokens' places in their sequences, in i32.
    pub positions: Tensor,
    /// Their slots in the KV cache, in i32.
    pub slots: Tensor,
    /// The slots that each token sees, which include its own.
    pub runs: Runs,
}

struct FusedLayer {
    attention_norm: Tensor,
    qkv: FusedLinear,
    head_norms: Option<HeadNormWeights>,
    output: FusedLinear,
    mlp_norm: Tensor,
    gate_and_up: FusedLinear,
    down: FusedLinear,
}

/// Linears that take the same input, as one whose outputs stand side by side.
struct FusedLinear {
    /// `[outputs, inputs]`
    weight: Tensor,
    /// `[outputs]`
    bias: Option<Tensor>,
    /// The adapter is not merged, since bf16 would round small updates away.
    lora: Option<FusedLora>,
}

struct FusedLora {
    /// `[ranks, inputs]`, where `ranks` is the sum of the linears' ranks.
    down: Tensor,
    /// `[outputs, ranks]`, block-diagonal and already scaled.
    up: Tensor,
}

struct Weight {
    tensor: Tensor,
    /// If this is false, the tensor is a view of the base model's, which must not be written to.
    is_copy: bool,
}

impl Weight {
    fn can_take(&self, other: &Self) -> bool {
        self.tensor.size() == other.tensor.size()
            && self.is_copy == other.is_copy
            && (self.is_copy || self.tensor.data_ptr() == other.tensor.data_ptr())
    }
}

/// Moves the weights that are computed as one next to each other, so that fusing copies nothing.
pub(crate) fn place_side_by_side(config: &ModelConfig, tensors: &mut Tensors) -> Result<()> {
    if !FusedDecoder::takes(config) {
        return Ok(());
    }
    for layer in 0..config.layers {
        for group in [attention::FUSED, feed_forward::FUSED].concat() {
            let names: Vec<_> = group
                .iter()
                .map(|module| weight_of(&in_layer(layer, module)))
                .collect();
            let weights: Vec<_> = names
                .iter()
                .filter_map(|name| tensors.remove(name))
                .collect();
            let rows: Vec<_> = weights.iter().map(|weight| weight.size()[0]).collect();
            let views = Tensor::f_cat(&weights, 0)?.f_split_with_sizes(rows, 0)?;
            tensors.extend(names.into_iter().zip(views));
        }
    }
    Ok(())
}

/// Makes the weights of a [`FusedDecoder`], and keeps a list of them.
struct Fuser {
    kind: Kind,
    is_over_base: bool,
    weights: Vec<Weight>,
}

impl Fuser {
    fn layer(&mut self, layer: &DecoderLayer) -> Result<FusedLayer> {
        let (Mixer::Attention(attention), FeedForward::Dense(mlp)) =
            (&layer.mixer, &layer.feed_forward)
        else {
            bail!("the `kernels` fast path does not support this model");
        };
        Ok(FusedLayer {
            qkv: self.linear(&[&attention.query, &attention.key, &attention.value])?,
            output: self.linear(&[&attention.output])?,
            gate_and_up: self.linear(&[&mlp.gate, &mlp.up])?,
            down: self.linear(&[&mlp.down])?,
            head_norms: self.head_norms(attention.head_norms.as_ref())?,
            attention_norm: self.norm(&layer.mixer_norm)?,
            mlp_norm: self.norm(&layer.feed_forward_norm)?,
        })
    }

    fn linear(&mut self, linears: &[&Linear]) -> Result<FusedLinear> {
        let lora = self.lora(linears)?;
        let biases: Option<Vec<_>> = linears.iter().map(|linear| linear.bias.as_ref()).collect();
        let bias = match biases {
            Some(biases) => Some(self.copy(Tensor::f_cat(&biases, 0)?)?),
            None => None,
        };
        let weights: Vec<_> = linears.iter().map(|linear| &linear.weight).collect();
        Ok(FusedLinear {
            weight: self.join(&weights)?,
            bias,
            lora,
        })
    }

    fn norm(&mut self, norm: &RmsNorm) -> Result<Tensor> {
        self.join(&[&norm.weight])
    }

    fn head_norms(&mut self, norms: Option<&HeadNorms>) -> Result<Option<HeadNormWeights>> {
        let Some(norms) = norms else { return Ok(None) };
        Ok(Some(HeadNormWeights {
            query: self.norm(&norms.query)?,
            key: self.norm(&norms.key)?,
        }))
    }

    fn lora(&mut self, linears: &[&Linear]) -> Result<Option<FusedLora>> {
        if linears.iter().all(|linear| linear.lora.is_none()) {
            return Ok(None);
        }
        let mut ups = Vec::new();
        let mut downs = Vec::new();
        for linear in linears {
            if let Some(LowRank { down, up, scale }) = &linear.lora {
                ups.push(up.f_mul_scalar(*scale)?);
                downs.push(down);
            } else {
                // A block of rank 0 gives this linear's outputs rows of zeros.
                let shape = [linear.weight.size()[0], 0];
                ups.push(Tensor::f_zeros(
                    shape,
                    (Kind::Float, linear.weight.device()),
                )?);
            }
        }
        Ok(Some(FusedLora {
            down: self.copy(Tensor::f_cat(&downs, 0)?)?,
            up: self.copy(Tensor::f_block_diag(&ups)?)?,
        }))
    }

    /// Joins weights along their first axis. The base model's already lie side by side, so a view
    /// covers them.
    fn join(&mut self, parts: &[&Tensor]) -> Result<Tensor> {
        if !self.is_over_base {
            return self.copy(Tensor::f_cat(parts, 0)?);
        }
        let mut shape = parts[0].size();
        shape[0] = parts.iter().map(|part| part.size()[0]).sum();
        let view = parts[0].f_as_strided(shape, parts[0].stride(), None)?;
        self.weights.push(Weight {
            tensor: view.shallow_clone(),
            is_copy: false,
        });
        Ok(view)
    }

    fn copy(&mut self, tensor: Tensor) -> Result<Tensor> {
        let copy = tensor.f_to_dtype(self.kind, false, true)?;
        self.weights.push(Weight {
            tensor: copy.shallow_clone(),
            is_copy: true,
        });
        Ok(copy)
    }
}

impl FusedLinear {
    /// Maps `[sequences, inputs]` to `[sequences, outputs]`.
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let mut output = input.f_linear(&self.weight, self.bias.as_ref())?;
        let Some(FusedLora { down, up }) = &self.lora else {
            return Ok(output);
        };
        Ok(output.f_addmm_(&input.f_linear(down, None::<Tensor>)?, &up.f_tr()?)?)
    }
}

impl FusedDecoder {
    /// Whether the kernels can compute this model. They know only Llama's kind of layer.
    pub fn takes(config: &ModelConfig) -> bool {
        let is_like_llama = |layer: &LayerShape| match layer.mixer {
            MixerShape::Attention(attention) => !attention.has_gate,
            MixerShape::DeltaNet(_) => false,
        };
        config.layer_shapes.iter().all(is_like_llama) && !config.has_experts()
    }

    /// With `is_over_base`, the decoder's weights are the base model's, after
    /// [`place_side_by_side`].
    pub fn new(decoder: &Decoder, kernels: Kernels, is_over_base: bool) -> Result<Self> {
        let mut fuser = Fuser {
            kind: decoder.placement.kind,
            is_over_base,
            weights: Vec::new(),
        };
        let mut rope = decoder.config.rope.frequencies.clone();
        rope.push(decoder.config.rope.attention_factor as f32);
        let rope = decoder.placement.upload(&rope)?;
        let embedding = match decoder.embedding.merged()? {
            Some(merged) => fuser.copy(merged)?,
            None => fuser.join(&[&decoder.embedding.weight])?,
        };
        let mut layers = Vec::new();
        for layer in &decoder.layers {
            layers.push(fuser.layer(layer)?);
        }
        Ok(Self {
            config: decoder.config.clone(),
            kernels,
            rope,
            embedding,
            layers,
            weights: fuser.weights,
        })
    }

    /// Copies another decoder's weights into this one's tensors. Returns false, and does nothing,
    /// if they do not fit.
    pub fn take_weights(&mut self, other: &Self) -> Result<bool> {
        let mut pairs = self.weights.iter().zip(&other.weights);
        let fits = self.weights.len() == other.weights.len()
            && pairs.all(|(ours, theirs)| ours.can_take(theirs));
        if !fits {
            return Ok(false);
        }
        for (ours, theirs) in self.weights.iter_mut().zip(&other.weights) {
            if ours.is_copy {
                ours.tensor.f_copy_(&theirs.tensor)?;
            }
        }
        Ok(true)
    }

    /// Returns the last layer's output, `[sequences, hidden]`. It writes the tokens' keys and values
    /// into the cache, and never waits for the device.
    pub fn hidden(&self, inputs: &DecodeInputs, cache: &[KeysValues]) -> Result<Tensor> {
        // `[sequences, hidden]`. The kernel of each norm first adds the output of the block before
        // it to this, in place.
        let residual = self.embedding.f_index_select(0, &inputs.tokens)?;
        let epsilon = self.config.norm_epsilon;
        let add_and_normalize = |output: Option<&Tensor>, weight| {
            self.kernels
                .add_and_normalize(&residual, output, weight, epsilon)
        };

        // Intermediate results stay unnamed, so that each is freed as soon as its statement ends.
        let mut mlp_output = None;
        for (layer, cached) in self.layers.iter().zip(cache) {
            let qkv = layer.qkv.forward(&add_and_normalize(
                mlp_output.as_ref(),
                &layer.attention_norm,
            )?)?;
            let queries = self.kernels.rotate_and_cache(AttentionInputs {
                shape: self.config.head_shape(),
                qkv: &qkv,
                rope: &self.rope,
                head_norms: layer.head_norms.as_ref(),
                norm_epsilon: epsilon,
                cached_keys: &cached.keys,
                cached_values: &cached.values,
                positions: &inputs.positions,
                slots: &inputs.slots,
            })?;
            let attended = inputs.runs.attend(&queries, cached)?;
            let normed =
                add_and_normalize(Some(&layer.output.forward(&attended)?), &layer.mlp_norm)?;
            mlp_output = Some(
                layer
                    .down
                    .forward(&self.kernels.swiglu(&layer.gate_and_up.forward(&normed)?)?)?,
            );
        }
        match mlp_output {
            Some(output) => Ok(residual.f_add(&output)?),
            None => Ok(residual),
        }
    }
}
