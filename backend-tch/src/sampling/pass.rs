//! Runs the decoder over a plan's tokens, and stores what later tokens need in the cache.

use anyhow::{Context, Result};
use tch::Tensor;

use super::cache::Cache;
use super::fused::FusedRunner;
use super::prefix_tree::Slot;
use super::scheduler::{Chunk, ChunkToken, Plan};
use crate::layers::{AttentionPlan, CacheWrite, Continuation, KeysValues, RecurrencePlan, Runs};
use crate::models::{Decoder, LayerCache, MixerShape};
use crate::placement::Placement;

pub(super) struct PassOutput {
    /// `[tokens, hidden]`
    pub hidden: Tensor,
    /// The row of `hidden` at which each of the plan's chunks starts.
    chunk_starts: Vec<usize>,
}

impl PassOutput {
    /// The row of `hidden` that belongs to a token.
    pub fn row(&self, token: ChunkToken) -> usize {
        self.chunk_starts[token.chunk] + token.offset
    }
}

/// Runs the plan on the fused decoder, if that takes it.
pub(super) fn run_fused(
    runner: &mut FusedRunner,
    placement: Placement,
    cache: &[KeysValues],
    plan: &Plan,
) -> Result<Option<PassOutput>> {
    let contexts: Vec<_> = plan.chunks.iter().map(|chunk| &chunk.context[..]).collect();
    if !plan.chunks.iter().all(Chunk::is_decode) || !Runs::suit(&contexts) {
        return Ok(None);
    }
    let tokens = placement.indices(plan.chunks.iter().map(|chunk| chunk.tokens[0] as usize))?;
    let steps = runner.plan(&contexts, 1)?;
    Ok(Some(PassOutput {
        hidden: runner.step(&steps, 0, &tokens, cache)?,
        chunk_starts: (0..contexts.len()).collect(),
    }))
}

pub(super) fn run(decoder: &Decoder, cache: &mut Cache, plan: &Plan) -> Result<PassOutput> {
    // Prefill comes first. Decode follows by length of context, so that tiles need little padding.
    let mut order: Vec<_> = plan.chunks.iter().enumerate().collect();
    order.sort_by_key(|(_, chunk)| (chunk.is_decode(), chunk.context.len()));

    let mut chunk_starts = vec![0; order.len()];
    let mut tokens = Vec::new();
    let mut positions = Vec::new();
    let mut slots = Vec::new();
    let mut continuations = Vec::new();
    for &(index, chunk) in &order {
        let first_position = chunk.context.len() - chunk.tokens.len();
        chunk_starts[index] = tokens.len();
        tokens.extend(&chunk.tokens);
        positions.extend(first_position..chunk.context.len());
        slots.extend(&chunk.context[first_position..]);
        if let Some(states) = plan.states.get(index) {
            continuations.push(Continuation {
                tokens: chunk.tokens.len(),
                source: states.source,
                target: states.target,
            });
        }
    }

    let attention = plan_attention(order.iter().map(|(_, chunk)| *chunk), decoder.placement)?;
    let recurrence = match decoder.config.delta_net() {
        Some(shape) => Some(RecurrencePlan::of_sequences(
            &continuations,
            shape,
            decoder.placement,
        )?),
        None => None,
    };
    let pass = decoder.begin_pass(positions, attention, recurrence)?;
    let slots = decoder.placement.indices(slots)?;
    let mut hidden = decoder.embed(&tokens)?;
    let mut keys_values = cache.keys_values.iter_mut();
    let mut states = cache.states.iter_mut();
    for (layer, shape) in decoder.config.layer_shapes.iter().enumerate() {
        let cache = match shape.mixer {
            MixerShape::Attention(_) => LayerCache::KeysValues(CacheWrite {
                cache: keys_values.next().context("a layer has no KV cache")?,
                slots: &slots,
            }),
            MixerShape::DeltaNet(_) => {
                LayerCache::States(states.next().context("a layer has no saved states")?)
            }
        };
        hidden = decoder.layer(layer, &hidden, &pass, Some(cache))?;
    }
    Ok(PassOutput {
        hidden,
        chunk_starts,
    })
}

fn plan_attention<'a>(
    sorted_chunks: impl Iterator<Item = &'a Chunk>,
    placement: Placement,
) -> Result<AttentionPlan> {
    let mut attention = AttentionPlan::new(placement);
    let mut decodes: Vec<&[Slot]> = Vec::new();
    for chunk in sorted_chunks {
        if chunk.is_decode() {
            decodes.push(&chunk.context);
        } else {
            attention.push_causal(chunk.tokens.len(), &chunk.context)?;
        }
    }
    attention.push_decodes(&decodes)?;
    Ok(attention)
}
