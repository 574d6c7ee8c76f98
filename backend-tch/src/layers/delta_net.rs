//! Gated DeltaNet, a linear attention. Where attention keeps the keys and values of all earlier
//! tokens, it keeps a state of a fixed size: a memory for each head, and the last few inputs of a
//! causal convolution.

mod chunks;
mod plan;
mod rule;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

pub(crate) use self::chunks::LONGEST_CHUNK;
pub(crate) use self::plan::{Continuation, RecurrencePlan};
use self::rule::RuleInputs;
use super::{Linear, RmsNorm};

/// This is added to the squared length of a query or a key before it is normalized.
const LENGTH_EPSILON: f64 = 1e-6;

#[derive(Clone, Copy)]
pub(crate) struct DeltaNetShape {
    pub key_heads: i64,
    /// This is a multiple of `key_heads`. Each of these heads has a memory.
    pub value_heads: i64,
    pub key_dim: i64,
    pub value_dim: i64,
    /// How many tokens the convolution sees, which is at least 2.
    pub conv_width: i64,
}

impl DeltaNetShape {
    /// The width of a token's queries, keys and values side by side.
    pub fn channels(self) -> i64 {
        2 * self.key_heads * self.key_dim + self.value_width()
    }

    pub fn value_width(self) -> i64 {
        self.value_heads * self.value_dim
    }

    /// The size of one sequence's state in one layer.
    pub fn state_bytes(self) -> usize {
        let elements = (self.conv_width - 1) * self.channels() + self.key_dim * self.value_width();
        elements as usize * size_of::<f32>()
    }
}

pub(crate) struct DeltaNet {
    pub shape: DeltaNetShape,
    pub qkv: Linear,
    /// The gate of the heads' outputs.
    pub gate: Linear,
    /// How strongly a token writes to each head's memory.
    pub strength: Linear,
    /// How long a time a token stands for, during which each head's memory decays.
    pub time_step: Linear,
    /// `[value_heads]`
    pub time_step_bias: Tensor,
    /// The logarithm of each head's rate of decay, `[value_heads]`.
    pub log_decay_rate: Tensor,
    /// `[channels, 1, conv_width]`. The last weight is that of the newest token.
    pub conv: Tensor,
    /// It computes in f32.
    pub norm: RmsNorm,
    pub output: Linear,
}

/// One layer's states of some sequences, in f32.
pub(crate) struct RecurrentStates {
    /// The convolution's last inputs, `[states, conv_width - 1, channels]`.
    recent: Tensor,
    /// `[states, value_heads, key_dim, value_dim]`
    memories: Tensor,
}

impl RecurrentStates {
    /// Makes room for `count` states, and adds the state of an empty sequence after them. The rest
    /// is not filled, so a CPU commits only the pages in use.
    pub fn new(shape: DeltaNetShape, count: usize, device: Device) -> Result<Self> {
        let count = count as i64;
        let recent = [count + 1, shape.conv_width - 1, shape.channels()];
        let memories = [count + 1, shape.value_heads, shape.key_dim, shape.value_dim];
        let states = Self {
            recent: Tensor::f_empty(recent, (Kind::Float, device))?,
            memories: Tensor::f_empty(memories, (Kind::Float, device))?,
        };
        let _ = states.recent.f_get(count)?.f_zero_()?;
        let _ = states.memories.f_get(count)?.f_zero_()?;
        Ok(states)
    }

    /// Copies out the states at `indices`.
    fn select(&self, indices: &Tensor) -> Result<Self> {
        Ok(Self {
            recent: self.recent.f_index_select(0, indices)?,
            memories: self.memories.f_index_select(0, indices)?,
        })
    }

    fn store(&mut self, indices: &Tensor, new: &Self) -> Result<()> {
        let _ = self.recent.f_index_copy_(0, indices, &new.recent)?;
        let _ = self.memories.f_index_copy_(0, indices, &new.memories)?;
        Ok(())
    }
}

impl DeltaNet {
    /// Maps `[tokens, hidden]` to the same shape. Sampling gives a cache, and training does not.
    pub fn forward(
        &self,
        input: &Tensor,
        plan: &RecurrencePlan,
        cache: Option<&mut RecurrentStates>,
    ) -> Result<Tensor> {
        let kind = input.f_kind()?;
        let projections = [&self.qkv, &self.gate, &self.strength, &self.time_step];
        let [qkv, gate, strength, time_step] = Linear::forward_all(projections, input)?;

        // Every state is read before any is written, so one may take the place of another.
        let cache = cache.zip(plan.carry.as_ref());
        let mut states = match &cache {
            Some((cache, carry)) => cache.select(&carry.sources)?,
            None => RecurrentStates::new(self.shape, 0, input.device())?,
        };
        let qkv = qkv.f_to_kind(Kind::Float)?;
        let conv_inputs = Tensor::f_cat(&[&states.recent.f_flatten(0, 1)?, &qkv], 0)?;
        let convolved = self.convolve(&qkv, &conv_inputs, plan, kind)?;
        let inputs = self.rule_inputs(&convolved, &strength, &time_step)?;

        // `[tokens, value_heads, value_dim]`
        let read = match cache {
            Some((cache, carry)) => {
                let read = rule::advance(&inputs, plan.chunks.as_ref(), &states.memories)?;
                let recent = conv_inputs.f_index_select(0, &carry.last_inputs)?;
                states.recent = recent.f_view_as(&states.recent)?;
                cache.store(&carry.targets, &states)?;
                read
            }
            None => rule::in_chunks(&inputs, plan.all_chunks()?, &states.memories)?.outputs,
        };
        let normed = self.norm.forward(&read)?.f_flatten(1, 2)?;
        let gated = normed.f_mul(&gate.f_to_kind(Kind::Float)?.f_silu()?)?;
        self.output.forward(&gated.f_to_kind(kind)?)
    }

    /// Mixes each token's `[channels]` with those of the tokens before it, which are rows of
    /// `conv_inputs`. It computes in f32, with weights of the precision `kind`.
    fn convolve(
        &self,
        own: &Tensor,
        conv_inputs: &Tensor,
        plan: &RecurrencePlan,
        kind: Kind,
    ) -> Result<Tensor> {
        let weights = self.conv.f_to_kind(kind)?.f_to_kind(Kind::Float)?;
        // `[conv_width, channels]`
        let weights = weights.f_squeeze_dim(1)?.f_tr()?.f_contiguous()?;
        let newest = self.shape.conv_width - 1;
        let mut sum = own.f_mul(&weights.f_get(newest)?)?;
        for (distance, earlier) in (1..).zip(&plan.earlier_inputs) {
            let weight = weights.f_get(newest - distance)?;
            sum = sum.f_addcmul(&conv_inputs.f_index_select(0, earlier)?, &weight)?;
        }
        Ok(sum.f_silu()?)
    }

    fn rule_inputs(
        &self,
        qkv: &Tensor,
        strength: &Tensor,
        time_step: &Tensor,
    ) -> Result<RuleInputs> {
        let shape = self.shape;
        let key_width = shape.key_heads * shape.key_dim;
        let parts = qkv.f_split_with_sizes([key_width, key_width, shape.value_width()], 1)?;
        let unit_heads = |side_by_side: &Tensor, length: f64| {
            let heads = side_by_side.f_unflatten(1, [shape.key_heads, shape.key_dim])?;
            let squares = heads.f_square()?.f_sum_dim_intlist(2, true, None)?;
            let scale = squares.f_add_scalar(LENGTH_EPSILON)?.f_rsqrt()?;
            let scaled = heads.f_mul(&scale.f_mul_scalar(length)?)?;
            // Neighbouring value heads share a key head.
            scaled.f_repeat_interleave_self_int(shape.value_heads / shape.key_heads, 1, None)
        };

        let time = time_step
            .f_to_kind(Kind::Float)?
            .f_add(&self.time_step_bias)?
            .f_softplus()?;
        let log_decays = time.f_mul(&self.log_decay_rate.f_exp()?.f_neg()?)?;
        let strengths = strength.f_to_kind(Kind::Float)?.f_sigmoid()?;
        Ok(RuleInputs {
            queries: unit_heads(&parts[0], (shape.key_dim as f64).sqrt().recip())?,
            keys: unit_heads(&parts[1], 1.0)?,
            values: parts[2].f_unflatten(1, [shape.value_heads, shape.value_dim])?,
            strengths: strengths.f_unsqueeze(2)?,
            log_decays: log_decays.f_unsqueeze(2)?,
        })
    }

    pub fn freeze(&mut self, kind: Kind) -> Result<()> {
        self.qkv.freeze(kind)?;
        self.gate.freeze(kind)?;
        self.strength.freeze(kind)?;
        self.time_step.freeze(kind)?;
        self.output.freeze(kind)
    }
}
