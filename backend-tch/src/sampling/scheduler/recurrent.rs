//! Plans a pass for a model with recurrent layers. A sequence cannot go on from any cached token,
//! but only from one that has a saved state, and each chunk saves the state after its last token.
//!
//! Most states are dropped as soon as their sequence has gone on. These stay as checkpoints:
//!
//! - the one near a prompt's end, for the other rollouts of its group;
//! - the one at a reply's end, for the episode's next turn;
//! - the one where a prompt parts from the cached tokens, for the next prompt that parts there.

use std::collections::{HashMap, HashSet};

use super::{Chunk, ChunkToken, Plan, Ready, Scheduler, StateMove, preempt_youngest};
use crate::sampling::prefix_tree::Slot;
use crate::sampling::saved_states::SavedStates;
use crate::sampling::sequence::ActiveSequence;

/// A prompt's checkpoint lies this many tokens before its end. The cache has no logits, so the last
/// token must be computed again. And a template may open a reply with tokens, such as `<think>`,
/// that the next turn's prompt no longer has.
const PROMPT_MARGIN: usize = 8;
/// Computing fewer tokens than this twice costs less than a checkpoint, or than waiting for a step.
const FEW_TOKENS: usize = 16;

impl Scheduler {
    pub(super) fn schedule_from_states(&mut self) -> Plan {
        let tree = &mut self.tree;
        let mut builder = Builder::default();
        let mut prefill_budget = self.prefill_tokens;
        for index in 0..self.sequences.len().min(self.max_sequences) {
            let (up_to_here, younger) = self.sequences.split_at_mut(index + 1);
            let sequence = &mut up_to_here[index];
            if !super::take_cached_prefix(sequence, younger, tree) {
                break;
            }

            let mut leg = Leg::next(sequence, &tree.states);
            if builder.join(index, sequence, leg) {
                continue;
            }
            let is_decode = leg.len() == 1;
            if builder.is_computing_much_of(&sequence.slots[leg.start..]) {
                leg.shorten(leg.start);
            } else if !is_decode {
                leg.shorten(leg.start.saturating_add(prefill_budget));
            }

            let wanted = leg.end.saturating_sub(sequence.slots.len());
            preempt_youngest(younger, tree, wanted);
            sequence.allocate_slots(tree, wanted);
            leg.shorten(sequence.slots.len());
            if !is_decode {
                prefill_budget -= leg.len();
            }
            builder.add(index, sequence, leg);
        }
        builder.finish(&mut tree.states)
    }
}

/// The tokens of a sequence from one saved state to the next.
#[derive(Clone, Copy)]
struct Leg {
    start: usize,
    end: usize,
    ends_at_checkpoint: bool,
}

impl Leg {
    /// Runs from the sequence's last saved state to its next checkpoint, or else to its end.
    fn next(sequence: &ActiveSequence, states: &SavedStates) -> Self {
        let length = sequence.tokens.len();
        let cached = sequence.slots.len();
        let before_last = &sequence.slots[..cached.min(length - 1)];
        let last_saved = before_last
            .iter()
            .rposition(|slot| states.get(*slot).is_some());
        let start = last_saved.map_or(0, |position| position + 1);

        let near_prompts_end = sequence.prompt_length.saturating_sub(PROMPT_MARGIN);
        let checkpoint = [cached, near_prompts_end]
            .into_iter()
            .filter(|end| (start + FEW_TOKENS..length).contains(end))
            .min();
        Self {
            start,
            end: checkpoint.unwrap_or(length),
            ends_at_checkpoint: checkpoint.is_some(),
        }
    }

    fn len(self) -> usize {
        self.end - self.start
    }

    fn shorten(&mut self, end: usize) {
        if end < self.end {
            self.end = end;
            self.ends_at_checkpoint = false;
        }
    }
}

#[derive(Default)]
struct Builder {
    plan: Plan,
    /// The slots whose tokens the plan computes.
    planned: HashSet<Slot>,
    /// The chunk that ends at each slot.
    chunk_ends: HashMap<Slot, usize>,
    /// The slots at which this pass saves a checkpoint.
    checkpoints: Vec<Slot>,
    /// The slots whose states are needed by sequences that sit this pass out.
    awaited: Vec<Slot>,
}

impl Builder {
    /// Lets a sequence share a chunk that ends where its leg does. Returns whether there is one.
    fn join(&mut self, index: usize, sequence: &ActiveSequence, leg: Leg) -> bool {
        let Some(&last_slot) = sequence.slots.get(leg.end - 1) else {
            return false;
        };
        let Some(&chunk) = self.chunk_ends.get(&last_slot) else {
            return false;
        };
        if leg.ends_at_checkpoint {
            self.checkpoints.push(last_slot);
        }
        if leg.end == sequence.tokens.len() {
            let offset = self.plan.chunks[chunk].tokens.len() - 1;
            self.plan.ready.push(Ready {
                sequence: index,
                last_token: ChunkToken { chunk, offset },
            });
        }
        true
    }

    /// Whether waiting for this pass may spare a sequence the work on these slots.
    fn is_computing_much_of(&self, slots: &[Slot]) -> bool {
        let slot = slots.get(FEW_TOKENS - 1);
        slot.is_some_and(|slot| self.planned.contains(slot))
    }

    /// Plans a leg whose tokens all have slots. It may be empty.
    fn add(&mut self, index: usize, sequence: &ActiveSequence, leg: Leg) {
        if leg.len() == 0 {
            self.awaited.extend(sequence.slots[..leg.start].last());
            return;
        }
        // A leg that was shortened may now end where another does.
        if self.join(index, sequence, leg) {
            return;
        }
        let context = &sequence.slots[..leg.end];
        self.planned.extend(&context[leg.start..]);
        self.chunk_ends
            .insert(context[leg.end - 1], self.plan.chunks.len());
        self.plan.chunks.push(Chunk {
            tokens: sequence.tokens[leg.start..leg.end].to_vec(),
            context: context.to_vec(),
        });
        self.join(index, sequence, leg);
    }

    /// Gives each chunk its two states. A pass reads all states before it writes any, so a target
    /// may take the place of any source.
    fn finish(mut self, states: &mut SavedStates) -> Plan {
        let chunks = &self.plan.chunks;
        let mut sources = Vec::new();
        for chunk in chunks {
            let saved = chunk.slot_before().and_then(|slot| states.get(slot));
            sources.push(saved.unwrap_or(states.empty()));
        }
        for slot in chunks.iter().filter_map(Chunk::slot_before) {
            if states.is_checkpoint(slot) {
                states.touch(slot);
            } else if !self.awaited.contains(&slot) {
                states.forget(slot);
            }
        }

        // Each sequence needs one state after this pass, and there is room for that many. Those are
        // used last, so none of them is evicted.
        for &slot in &self.awaited {
            states.touch(slot);
        }
        for (chunk, source) in chunks.iter().zip(sources) {
            let target = states.insert(chunk.context[chunk.context.len() - 1]);
            self.plan.states.push(StateMove { source, target });
        }
        for slot in self.checkpoints {
            states.make_checkpoint(slot);
        }
        self.plan
    }
}
