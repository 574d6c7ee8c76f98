//! Decides which tokens each step computes. It touches no tensor.
//!
//! Older sequences come first. When the cache is full the youngest gives up its slots, and later goes on where it was.

use std::collections::HashMap;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rllm_gateway::{Finish, SampleRequest, SampledToken};

use super::draw::{Draw, Settings};
use super::grammar::Constraint;
use super::prefix_tree::{PrefixTree, Slot};

/// Where a sequence's tokens go. Dropping the other end cancels it.
pub(crate) type Receiver = tokio::sync::mpsc::UnboundedSender<anyhow::Result<SampledToken>>;

pub(super) struct Sequence {
    /// The prompt, then what was sampled.
    tokens: Vec<u32>,
    /// Of the first tokens, as far as they are in the cache.
    slots: Vec<Slot>,
    tokens_left: usize,
    stop_tokens: Vec<u32>,
    settings: Settings,
    pub constraint: Option<Constraint>,
    random: ChaCha8Rng,
    receiver: Receiver,
}

/// Consecutive tokens to compute.
pub(super) struct Chunk {
    pub tokens: Vec<u32>,
    /// The slots of everything before them, then their own.
    pub context: Vec<Slot>,
}

/// A sequence whose next token can be drawn.
pub(super) struct Ready {
    pub sequence: usize,
    /// Its last token, as a chunk and an offset in it.
    pub token: (usize, usize),
}

#[derive(Default)]
pub(super) struct Plan {
    pub chunks: Vec<Chunk>,
    pub ready: Vec<Ready>,
}

pub(super) struct Scheduler {
    sequences: Vec<Sequence>,
    tree: PrefixTree,
    max_sequences: usize,
    prefill_tokens: usize,
}

impl Sequence {
    pub fn new(request: SampleRequest, constraint: Option<Constraint>, receiver: Receiver) -> Self {
        Self {
            settings: Settings { temperature: request.temperature, top_p: request.top_p, top_k: request.top_k },
            random: ChaCha8Rng::seed_from_u64(request.seed),
            tokens: request.prompt,
            slots: Vec::new(),
            tokens_left: request.max_tokens,
            stop_tokens: request.stop_tokens,
            constraint,
            receiver,
        }
    }

    /// Each sequence has its own random numbers, so its reply does not depend on what it is batched with.
    pub fn next_draw(&mut self, row: usize) -> Draw {
        Draw { row, settings: self.settings, uniform: self.random.random() }
    }

    pub fn fail(&mut self, error: anyhow::Error) {
        self.tokens_left = 0;
        let _ = self.receiver.send(Err(error));
    }

    fn next_key(&self) -> Option<super::prefix_tree::Key> {
        Some((self.slots.last().copied(), *self.tokens.get(self.slots.len())?))
    }
}

impl Scheduler {
    /// No sequence may be longer than `slots`.
    pub fn new(slots: usize, max_sequences: usize, prefill_tokens: usize) -> Self {
        Self { sequences: Vec::new(), tree: PrefixTree::new(slots), max_sequences, prefill_tokens }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.sequences.push(sequence);
    }

    pub fn is_idle(&self) -> bool {
        self.sequences.is_empty()
    }

    pub fn sequence(&mut self, index: usize) -> &mut Sequence {
        &mut self.sequences[index]
    }

    /// Forgets the cache and every sequence.
    pub fn reset(&mut self) -> Vec<Receiver> {
        self.tree.clear();
        self.sequences.drain(..).map(|sequence| sequence.receiver).collect()
    }

    pub fn schedule(&mut self) -> Plan {
        self.retire();
        let (mut plan, mut budget) = (Plan::default(), self.prefill_tokens);
        let mut computed = HashMap::new();
        for index in 0..self.sequences.len().min(self.max_sequences) {
            let (older, younger) = self.sequences.split_at_mut(index + 1);
            let sequence = &mut older[index];
            let is_starting = sequence.slots.is_empty();
            while let Some(slot) = sequence.next_key().and_then(|key| self.tree.hold(key)) {
                sequence.slots.push(slot);
            }
            let missing = sequence.tokens.len() - sequence.slots.len();
            // Starting what cannot finish its prompt would only take slots from others.
            if is_starting && missing > self.tree.available() && younger.iter().all(|it| it.slots.is_empty()) {
                self.tree.release(std::mem::take(&mut sequence.slots));
                break;
            }
            let mut first = sequence.slots.len();
            let allowed = if missing == 1 { 1 } else { missing.min(budget) };
            for victim in younger.iter_mut().rev() {
                if self.tree.available() >= allowed {
                    break;
                }
                self.tree.release(std::mem::take(&mut victim.slots));
            }
            while sequence.slots.len() < first + allowed
                && let Some(slot) = sequence.next_key().and_then(|key| self.tree.insert(key))
            {
                sequence.slots.push(slot);
            }
            budget -= if missing == 1 { 0 } else { sequence.slots.len() - first };

            let last = sequence.slots.last().filter(|_| sequence.slots.len() == sequence.tokens.len());
            // The cache has no logits, so a last token that is already in it is computed again.
            if missing == 0 && last.is_some_and(|slot| !computed.contains_key(slot)) {
                first -= 1;
            }
            if first < sequence.slots.len() {
                let new = sequence.slots[first..].iter().enumerate();
                computed.extend(new.map(|(offset, slot)| (*slot, (plan.chunks.len(), offset))));
                let tokens = sequence.tokens[first..sequence.slots.len()].to_vec();
                plan.chunks.push(Chunk { tokens, context: sequence.slots.clone() });
            }
            plan.ready.extend(last.and_then(|slot| computed.get(slot)).map(|&token| Ready { sequence: index, token }));
        }
        plan
    }

    /// Hands each ready sequence its token and logprob.
    pub fn deliver(&mut self, drawn: impl Iterator<Item = (usize, (u32, f32))>, version: Option<i64>) {
        for (index, (id, logprob)) in drawn {
            let sequence = &mut self.sequences[index];
            let is_stop = sequence.stop_tokens.contains(&id);
            sequence.tokens.push(id);
            sequence.constraint.iter_mut().for_each(|constraint| constraint.advance(id));
            sequence.tokens_left = if is_stop { 0 } else { sequence.tokens_left - 1 };
            let finish = (sequence.tokens_left == 0).then_some(if is_stop { Finish::Stop } else { Finish::Length });
            let _ = sequence.receiver.send(Ok(SampledToken::new(id, logprob.into(), version, finish)));
        }
        self.retire();
    }

    fn retire(&mut self) {
        for sequence in self.sequences.extract_if(.., |it| it.tokens_left == 0 || it.receiver.is_closed()) {
            self.tree.release(sequence.slots);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays the model: a slot holds a hash of its whole context, and the next token follows from that hash.
    /// Returns each prompt's reply, and how many tokens were computed.
    fn simulate(scheduler: &mut Scheduler, cache: &mut [u64], prompts: &[Vec<u32>]) -> (Vec<Vec<u32>>, usize) {
        let start = |prompt: &Vec<u32>| {
            let (sender, receiver) = tokio::sync::mpsc::unbounded_channel();
            scheduler.add(Sequence::new(SampleRequest::new(prompt.clone(), 6), None, sender));
            receiver
        };
        let receivers: Vec<_> = prompts.iter().map(start).collect();
        let mut computed = 0;
        while !scheduler.is_idle() {
            let plan = scheduler.schedule();
            assert!(!plan.chunks.is_empty(), "the scheduler is stuck");
            for Chunk { tokens, context } in &plan.chunks {
                for (position, token) in (context.len() - tokens.len()..).zip(tokens) {
                    let seen = context[..position].iter().fold(7u64, |hash, slot| hash.wrapping_mul(31) ^ cache[*slot]);
                    cache[context[position]] = (seen ^ u64::from(*token)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
                    computed += 1;
                }
            }
            let drawn = plan.ready.iter().map(|&Ready { sequence, token: (chunk, offset) }| {
                let Chunk { tokens, context } = &plan.chunks[chunk];
                (sequence, ((cache[context[context.len() - tokens.len() + offset]] >> 48) as u32, 0.0))
            });
            scheduler.deliver(drawn, None);
        }
        let reply = |mut it: tokio::sync::mpsc::UnboundedReceiver<anyhow::Result<SampledToken>>| {
            std::iter::from_fn(|| Some(it.try_recv().ok()?.unwrap().id)).collect()
        };
        (receivers.into_iter().map(reply).collect(), computed)
    }

    fn with_room(prompts: &[Vec<u32>]) -> (Vec<Vec<u32>>, usize) {
        simulate(&mut Scheduler::new(4096, 256, 4096), &mut [0; 4096], prompts)
    }

    #[test]
    fn a_shared_prompt_is_computed_once() {
        let (replies, computed) = with_room(&vec![Vec::from_iter(0..20); 8]);
        assert!(replies.iter().all(|reply| reply.len() == 6));
        assert_eq!(computed, 20 + 5);
    }

    #[test]
    fn a_later_turn_computes_only_what_is_new() {
        let (mut scheduler, mut cache) = (Scheduler::new(256, 8, 64), [0; 256]);
        let (replies, _) = simulate(&mut scheduler, &mut cache, &[Vec::from_iter(0..20)]);
        let second = (0..20).chain(replies[0].clone()).chain([1, 2, 3]).collect();
        assert_eq!(simulate(&mut scheduler, &mut cache, &[second]).1, 1 + 3 + 5);
    }

    #[test]
    fn a_small_cache_makes_sequences_wait_and_changes_no_reply() {
        for seed in 0..200 {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let mut prompt = || (0..random.random_range(1..14)).map(|_| random.random_range(0..2)).collect();
            let prompts: Vec<Vec<u32>> = (0..12).map(|_| prompt()).collect();
            let slots = random.random_range(19..50);
            let mut scheduler = Scheduler::new(slots, random.random_range(1..13), random.random_range(1..20));
            assert_eq!(simulate(&mut scheduler, &mut vec![0; slots], &prompts).0, with_room(&prompts).0, "seed {seed}");
        }
    }
}
