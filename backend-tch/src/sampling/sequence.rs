//! A sequence that is being sampled: its tokens, its slots in the KV cache, and its random numbers.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rllm_gateway::{Finish, SampleRequest, SampledToken};

use super::draw::{Draw, DrawnToken, Settings};
use super::prefix_tree::{Edge, PrefixTree, Slot};
use crate::grammar::Constraint;

/// Where a sequence's tokens go. Dropping the receiving end cancels the sequence.
pub(crate) type TokenSender = tokio::sync::mpsc::UnboundedSender<anyhow::Result<SampledToken>>;

pub(super) struct ActiveSequence {
    /// The prompt, and then what was sampled.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    /// The cache slots of the first tokens. It is empty before prefill and after preemption.
    pub slots: Vec<Slot>,
    /// How many more tokens may be sampled. It is 0 once the sequence has ended.
    pub tokens_left: usize,
    pub settings: Settings,
    pub constraint: Option<Constraint>,
    pub sender: TokenSender,
    stop_tokens: Vec<u32>,
    /// Each sequence has its own, so that its reply does not depend on what it is batched with.
    random: ChaCha8Rng,
}

impl ActiveSequence {
    pub fn new(
        request: SampleRequest,
        constraint: Option<Constraint>,
        sender: TokenSender,
    ) -> Self {
        Self {
            prompt_length: request.prompt.len(),
            tokens: request.prompt,
            slots: Vec::new(),
            tokens_left: request.max_tokens,
            settings: Settings {
                temperature: request.temperature,
                top_p: request.top_p,
                top_k: request.top_k,
            },
            constraint,
            sender,
            stop_tokens: request.stop_tokens,
            random: ChaCha8Rng::seed_from_u64(request.seed),
        }
    }

    /// Whether it holds any of the cache.
    pub fn is_running(&self) -> bool {
        !self.slots.is_empty()
    }

    /// Whether it has ended or been cancelled.
    pub fn is_over(&self) -> bool {
        self.tokens_left == 0 || self.sender.is_closed()
    }

    /// The number of tokens that have no slot yet.
    pub fn uncached_tokens(&self) -> usize {
        self.tokens.len() - self.slots.len()
    }

    /// Whether it is decoding, and has no grammar that must see each token before the next.
    pub fn can_burst(&self) -> bool {
        self.uncached_tokens() == 1 && self.constraint.is_none()
    }

    /// The place in the prefix tree of the first token that has no slot.
    pub fn next_edge(&self) -> Option<Edge> {
        Some(Edge {
            parent: self.slots.last().copied(),
            token: *self.tokens.get(self.slots.len())?,
        })
    }

    /// Holds the slots of as many of its next tokens as are already in the cache.
    pub fn hold_cached_prefix(&mut self, tree: &mut PrefixTree) {
        while let Some(edge) = self.next_edge()
            && let Some(slot) = tree.hold(edge)
        {
            self.slots.push(slot);
        }
    }

    /// Takes slots for up to `count` more tokens, as far as the cache has room.
    pub fn allocate_slots(&mut self, tree: &mut PrefixTree, count: usize) {
        let end = self.slots.len() + count;
        while self.slots.len() < end
            && let Some(edge) = self.next_edge()
            && let Some(slot) = tree.insert(edge)
        {
            self.slots.push(slot);
        }
    }

    pub fn release_slots(&mut self, tree: &mut PrefixTree) {
        tree.release(std::mem::take(&mut self.slots));
    }

    /// Returns its next random number in [0, 1).
    pub fn next_uniform(&mut self) -> f64 {
        self.random.random()
    }

    /// Prepares the draw of its next token from that row of the logits.
    pub fn next_draw(&mut self, row: usize) -> Draw {
        Draw {
            row,
            settings: self.settings,
            uniform: self.next_uniform(),
        }
    }

    /// Appends a token that was drawn for it, and sends that token to the caller.
    pub fn append(&mut self, token: DrawnToken, version: Option<i64>) {
        self.tokens.push(token.id);
        if let Some(constraint) = &mut self.constraint {
            constraint.advance(token.id);
        }

        let is_stop = self.stop_tokens.contains(&token.id);
        self.tokens_left = if is_stop { 0 } else { self.tokens_left - 1 };
        let finish = if is_stop {
            Some(Finish::Stop)
        } else if self.tokens_left == 0 {
            Some(Finish::Length)
        } else {
            None
        };
        let sampled = SampledToken::new(token.id, token.logprob.into(), version, finish);
        let _ = self.sender.send(Ok(sampled));
    }

    pub fn fail(&mut self, error: anyhow::Error) {
        self.tokens_left = 0;
        let _ = self.sender.send(Err(error));
    }
}
