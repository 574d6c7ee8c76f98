//! Grouped-query self-attention: its projections, and the keys and values that it caches.

mod flash;
mod plan;
mod runs;
mod sdpa;
mod segments;

use anyhow::Result;
use tch::{Kind, Tensor};

pub(crate) use self::plan::AttentionPlan;
pub(crate) use self::runs::{LONGEST_RUN, Runs, SlotRuns};
use super::rotary::Rotation;
use super::{Linear, RmsNorm};

pub(crate) struct SelfAttention {
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub output: Linear,
    pub head_norms: Option<HeadNorms>,
    pub head_dim: i64,
    /// Whether `query` gives a gate after each head's query. The gate scales the head's output.
    pub has_gate: bool,
}

/// The norms that some models apply to each head's query and key.
pub(crate) struct HeadNorms {
    pub query: RmsNorm,
    pub key: RmsNorm,
}

/// A pass's queries and keys before they are rotated, and its values.
struct Projected {
    /// `[tokens, heads, head_dim]`
    queries: Tensor,
    /// `[tokens, heads, head_dim]`
    gates: Option<Tensor>,
    /// `[tokens, kv_heads, head_dim]`
    keys: Tensor,
    /// `[tokens, kv_heads, head_dim]`
    values: Tensor,
}

/// Both tensors are `[tokens, kv_heads, head_dim]`. In the KV cache, the first axis is the slot.
pub(crate) struct KeysValues {
    pub keys: Tensor,
    pub values: Tensor,
}

/// One layer's KV cache, and where in it the tokens of a forward pass go.
pub(crate) struct CacheWrite<'a> {
    pub cache: &'a mut KeysValues,
    /// `[tokens]`
    pub slots: &'a Tensor,
}

impl SelfAttention {
    /// Maps `[tokens, hidden]` to the same shape. Sampling gives a cache, and training does not.
    pub fn forward(
        &self,
        input: &Tensor,
        rotation: &Rotation,
        plan: &AttentionPlan,
        cache: Option<CacheWrite>,
    ) -> Result<Tensor> {
        let projected = self.project(input)?;
        let new = KeysValues {
            keys: rotation.apply(&projected.keys)?,
            values: projected.values,
        };
        let context = match cache {
            Some(cache) => cache.store(new)?,
            None => new,
        };
        // `[tokens, heads * head_dim]`
        let mut attended = plan.attend(&rotation.apply(&projected.queries)?, &context)?;
        if let Some(gates) = &projected.gates {
            attended = attended.f_mul(&gates.f_sigmoid()?.f_flatten(1, 2)?)?;
        }
        self.output.forward(&attended)
    }

    /// Projects `[tokens, hidden]`.
    fn project(&self, input: &Tensor) -> Result<Projected> {
        let [queries, keys, values] =
            Linear::forward_all([&self.query, &self.key, &self.value], input)?;
        let by_head = [input.size()[0], -1, self.head_dim];
        let mut projected = Projected {
            queries: queries.f_view(by_head)?,
            gates: None,
            keys: keys.f_view(by_head)?,
            values: values.f_view(by_head)?,
        };
        if self.has_gate {
            let pairs = projected.queries.f_unflatten(1, [-1, 2])?;
            projected.queries = pairs.f_select(2, 0)?.f_contiguous()?;
            projected.gates = Some(pairs.f_select(2, 1)?);
        }
        if let Some(norms) = &self.head_norms {
            projected.queries = norms.query.forward(&projected.queries)?;
            projected.keys = norms.key.forward(&projected.keys)?;
        }
        Ok(projected)
    }

    pub fn freeze(&mut self, kind: Kind) -> Result<()> {
        self.query.freeze(kind)?;
        self.key.freeze(kind)?;
        self.value.freeze(kind)?;
        self.output.freeze(kind)
    }
}

impl KeysValues {
    /// Copies out the tokens at `indices`.
    fn select(&self, indices: &Tensor) -> Result<Self> {
        Ok(Self {
            keys: self.keys.f_index_select(0, indices)?,
            values: self.values.f_index_select(0, indices)?,
        })
    }
}

impl CacheWrite<'_> {
    /// Writes a pass's keys and values to their slots, and returns a view of the whole cache.
    fn store(self, new: KeysValues) -> Result<KeysValues> {
        Ok(KeysValues {
            keys: self.cache.keys.f_index_copy_(0, self.slots, &new.keys)?,
            values: self
                .cache
                .values
                .f_index_copy_(0, self.slots, &new.values)?,
        })
    }
}
