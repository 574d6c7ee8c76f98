//! Decides which tokens each step computes. It touches no tensor.
//!
//! Older sequences come first. When the cache is full the youngest is preempted: it gives up its
//! slots, and later prefills again and goes on where it was.

mod recurrent;

use std::collections::HashMap;

use super::draw::{DrawnToken, Settings};
use super::prefix_tree::{PrefixTree, Slot};
use super::saved_states::StateId;
use super::sequence::{ActiveSequence, TokenSender};

/// The work of one forward pass.
#[derive(Default)]
pub(super) struct Plan {
    pub chunks: Vec<Chunk>,
    pub ready: Vec<Ready>,
    /// A model with recurrent layers has one of these for each chunk.
    pub states: Vec<StateMove>,
}

/// The saved state that a chunk starts from, and the place for the state at its end.
#[derive(Clone, Copy)]
pub(super) struct StateMove {
    pub source: StateId,
    pub target: StateId,
}

/// Consecutive tokens of one sequence that are to be computed.
pub(super) struct Chunk {
    pub tokens: Vec<u32>,
    /// The slots of everything before the tokens, and then their own.
    pub context: Vec<Slot>,
}

impl Chunk {
    pub fn is_decode(&self) -> bool {
        self.tokens.len() == 1
    }

    /// The slot of the token before its first.
    fn slot_before(&self) -> Option<Slot> {
        let earlier = &self.context[..self.context.len() - self.tokens.len()];
        earlier.last().copied()
    }
}

/// The place of a token in a plan.
#[derive(Clone, Copy)]
pub(super) struct ChunkToken {
    pub chunk: usize,
    pub offset: usize,
}

/// A sequence whose next token can be drawn after the pass.
pub(super) struct Ready {
    pub sequence: usize,
    /// This may be in the chunk of another sequence that has the same tokens.
    pub last_token: ChunkToken,
}

/// A sequence's part in a burst of decode steps.
pub(super) struct Lane {
    /// The token that the first step computes.
    pub token: u32,
    /// The slots of the sequence's context, and then a reserved one for each step.
    pub slots: Vec<Slot>,
    pub settings: Settings,
    /// A random number for each step.
    pub uniforms: Vec<f64>,
}

pub(super) struct Scheduler {
    /// The oldest comes first.
    sequences: Vec<ActiveSequence>,
    tree: PrefixTree,
    /// The most sequences that run at once.
    max_sequences: usize,
    /// The most tokens that one step prefills.
    prefill_tokens: usize,
}

impl Scheduler {
    /// No sequence may be longer than the tree's capacity. If the tree saves states, it must have
    /// room for `max_sequences` of them.
    pub fn new(tree: PrefixTree, max_sequences: usize, prefill_tokens: usize) -> Self {
        Self {
            sequences: Vec::new(),
            tree,
            max_sequences,
            prefill_tokens,
        }
    }

    pub fn add(&mut self, sequence: ActiveSequence) {
        self.sequences.push(sequence);
    }

    pub fn is_idle(&self) -> bool {
        self.sequences.is_empty()
    }

    pub fn sequence(&mut self, index: usize) -> &mut ActiveSequence {
        &mut self.sequences[index]
    }

    /// Forgets the cache and every sequence, and returns the sequences' senders.
    pub fn reset(&mut self) -> Vec<TokenSender> {
        self.tree.clear();
        self.sequences
            .drain(..)
            .map(|sequence| sequence.sender)
            .collect()
    }

    /// Forgets the cache. Each sequence prefills again when it is its turn.
    pub fn preempt_all(&mut self) {
        self.tree.clear();
        for sequence in &mut self.sequences {
            sequence.slots.clear();
        }
    }

    /// Plans the next forward pass, and gives its tokens their slots.
    pub fn schedule(&mut self) -> Plan {
        self.retire();
        if self.tree.states.capacity() > 0 {
            return self.schedule_from_states();
        }
        let tree = &mut self.tree;
        let mut builder = PlanBuilder::default();
        let mut prefill_budget = self.prefill_tokens;
        for index in 0..self.sequences.len().min(self.max_sequences) {
            let (up_to_here, younger) = self.sequences.split_at_mut(index + 1);
            let sequence = &mut up_to_here[index];
            if !take_cached_prefix(sequence, younger, tree) {
                break;
            }
            let cached = sequence.slots.len();
            let uncached = sequence.uncached_tokens();

            let is_decode = uncached == 1;
            let wanted = if is_decode {
                1
            } else {
                uncached.min(prefill_budget)
            };
            preempt_youngest(younger, tree, wanted);
            sequence.allocate_slots(tree, wanted);
            if !is_decode {
                prefill_budget -= sequence.slots.len() - cached;
            }
            builder.add(index, sequence, cached);
        }
        builder.plan
    }

    /// Gives drawn tokens to the sequences at those indices.
    pub fn deliver(
        &mut self,
        drawn: impl IntoIterator<Item = (usize, DrawnToken)>,
        version: Option<i64>,
    ) {
        for (index, token) in drawn {
            self.sequences[index].append(token, version);
        }
        self.retire();
    }

    /// Returns a lane for each running sequence, if they all just decode, the cache has room, and
    /// `takes_contexts` agrees. [`Self::end_burst`] must then follow.
    pub fn begin_burst(
        &mut self,
        most_steps: usize,
        takes_contexts: impl Fn(&[&[Slot]]) -> bool,
    ) -> Option<Vec<Lane>> {
        self.retire();
        let admitted = self.sequences.len().min(self.max_sequences);
        let admitted = &mut self.sequences[..admitted];
        let last_running = admitted.iter().rposition(ActiveSequence::is_running)?;
        let (running, waiting) = admitted.split_at_mut(last_running + 1);

        // A prefill that has room goes before any burst.
        if let Some(next) = waiting.first()
            && next.tokens.len() <= self.tree.available()
        {
            return None;
        }
        let most_left = running.iter().map(|sequence| sequence.tokens_left).max()?;
        let steps = most_left.min(most_steps);
        let has_room = self.tree.available() >= running.len() * steps;
        if !has_room || !running.iter().all(ActiveSequence::can_burst) {
            return None;
        }

        let contexts: Vec<_> = running.iter().map(|sequence| &sequence.slots[..]).collect();
        if !takes_contexts(&contexts) {
            return None;
        }

        let mut lanes = Vec::with_capacity(running.len());
        for sequence in running {
            let mut slots = sequence.slots.clone();
            for _ in 0..steps {
                slots.extend(self.tree.reserve(slots.last().copied()));
            }
            lanes.push(Lane {
                token: sequence.tokens[sequence.slots.len()],
                slots,
                settings: sequence.settings,
                uniforms: (0..steps).map(|_| sequence.next_uniform()).collect(),
            });
        }
        Some(lanes)
    }

    /// Gives each lane's tokens to its sequence. What was drawn after a sequence's end is dropped.
    pub fn end_burst(
        &mut self,
        lanes: Vec<Lane>,
        drawn: Vec<Vec<DrawnToken>>,
        version: Option<i64>,
    ) {
        for ((sequence, lane), tokens) in self.sequences.iter_mut().zip(lanes).zip(drawn) {
            let reserved = &lane.slots[sequence.slots.len()..];
            for (&slot, token) in reserved.iter().zip(tokens) {
                if sequence.tokens_left > 0
                    && let Some(edge) = sequence.next_edge()
                {
                    sequence.slots.push(self.tree.assign(slot, edge));
                    sequence.append(token, version);
                } else {
                    self.tree.unreserve(slot);
                }
            }
        }
        self.retire();
    }

    /// Removes the sequences that are over. Their tokens stay cached until the slots are needed.
    fn retire(&mut self) {
        for sequence in self.sequences.extract_if(.., |sequence| sequence.is_over()) {
            if let Some(&last) = sequence.slots.last() {
                self.tree.states.make_checkpoint(last);
            }
            self.tree.release(sequence.slots);
        }
    }
}

/// Holds what the cache has of a sequence. Returns false if the sequence must wait for room.
fn take_cached_prefix(
    sequence: &mut ActiveSequence,
    younger: &[ActiveSequence],
    tree: &mut PrefixTree,
) -> bool {
    let is_starting = !sequence.is_running();
    sequence.hold_cached_prefix(tree);
    // Starting a prefill that cannot finish would only take slots from others.
    if is_starting
        && sequence.uncached_tokens() > tree.available()
        && !younger.iter().any(ActiveSequence::is_running)
    {
        sequence.release_slots(tree);
        return false;
    }
    true
}

/// Preempts sequences, from the last one back, until `wanted` slots are available.
fn preempt_youngest(sequences: &mut [ActiveSequence], tree: &mut PrefixTree, wanted: usize) {
    for sequence in sequences.iter_mut().rev() {
        if tree.available() >= wanted {
            break;
        }
        sequence.release_slots(tree);
    }
}

#[derive(Default)]
struct PlanBuilder {
    plan: Plan,
    /// Where the plan computes each of the slots that it fills.
    planned: HashMap<Slot, ChunkToken>,
}

impl PlanBuilder {
    /// Plans the tokens of a sequence that have a slot, apart from the first `cached`.
    fn add(&mut self, index: usize, sequence: &ActiveSequence, cached: usize) {
        let last_slot = if sequence.uncached_tokens() == 0 {
            sequence.slots.last()
        } else {
            None
        };
        let end = sequence.slots.len();
        let mut start = cached;
        // The cache has no logits, so a last token that is already in it is computed again.
        if cached == sequence.tokens.len()
            && last_slot.is_some_and(|slot| !self.planned.contains_key(slot))
        {
            start -= 1;
        }

        if start < end {
            let chunk = self.plan.chunks.len();
            for (offset, slot) in sequence.slots[start..].iter().enumerate() {
                self.planned.insert(*slot, ChunkToken { chunk, offset });
            }
            self.plan.chunks.push(Chunk {
                tokens: sequence.tokens[start..end].to_vec(),
                context: sequence.slots.clone(),
            });
        }
        if let Some(slot) = last_slot
            && let Some(&last_token) = self.planned.get(slot)
        {
            self.plan.ready.push(Ready {
                sequence: index,
                last_token,
            });
        }
    }
}

#[cfg(test)]
mod tests;
