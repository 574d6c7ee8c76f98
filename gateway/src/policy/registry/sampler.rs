//! A registered trainer as a [`Sampler`], whose replies survive the loss of a connection.

use std::sync::Arc;

use anyhow::Result;
use futures::StreamExt;
use futures::stream::BoxStream;

use super::link::RemoteSequence;
use super::{Registry, unavailable};
use crate::error::ApiError;
use crate::sampler::{SampleRequest, SampledToken, Sampler};
use crate::trace::LogprobKind;

#[derive(Clone)]
pub(super) struct TrainerSampler {
    pub registry: Arc<Registry>,
    /// The training run that registered this sampler. No other run may answer for it.
    pub run: String,
    pub context_length: usize,
    pub takes_grammars: bool,
    pub grammars_are_replayed: bool,
    pub logprob_kind: LogprobKind,
}

impl Sampler for TrainerSampler {
    fn sample(&self, request: SampleRequest) -> BoxStream<'static, Result<SampledToken>> {
        let reply = ResumableReply {
            sampler: self.clone(),
            rest: request,
            has_begun: false,
            sequence: None,
        };
        futures::stream::try_unfold(reply, |mut reply| async {
            Ok(reply.next().await?.map(|token| (token, reply)))
        })
        .boxed()
    }

    fn context_length(&self) -> usize {
        self.context_length
    }

    fn logprob_kind(&self) -> LogprobKind {
        self.logprob_kind
    }

    fn takes_grammars(&self) -> bool {
        self.takes_grammars
    }

    fn grammars_are_replayed(&self) -> bool {
        self.grammars_are_replayed
    }
}

/// A reply that goes on from its last token over the trainer's next link, if one link breaks.
struct ResumableReply {
    sampler: TrainerSampler,
    /// The request for what is left to sample. Its prompt ends with the tokens sampled so far.
    rest: SampleRequest,
    has_begun: bool,
    /// This is `None` before the first link and between two links.
    sequence: Option<RemoteSequence>,
}

impl ResumableReply {
    /// The next token, or `None` after the last.
    async fn next(&mut self) -> Result<Option<SampledToken>> {
        while self.rest.max_tokens > 0 {
            let Some(sequence) = &mut self.sequence else {
                self.sequence = Some(self.start_sequence().await?);
                continue;
            };
            match sequence.next().await? {
                Some(token) => {
                    self.advance(&token);
                    return Ok(Some(token));
                }
                None => self.sequence = None,
            }
        }
        Ok(None)
    }

    /// Moves a sampled token into the prompt of what is left.
    fn advance(&mut self, token: &SampledToken) {
        self.has_begun = true;
        self.rest.prompt.push(token.id);
        if token.finish.is_some() {
            self.rest.max_tokens = 0;
        } else {
            self.rest.max_tokens -= 1;
        }
        // The rest must not be drawn with the random numbers that drew the beginning.
        self.rest.seed = xxhash_rust::xxh3::xxh3_64(&self.rest.seed.to_le_bytes());
    }

    /// Waits until the trainer is connected, and asks it for what is left.
    async fn start_sequence(&self) -> Result<RemoteSequence, ApiError> {
        let link = self.sampler.registry.wait_for_connection().await?.link;
        if link.run != self.sampler.run {
            return Err(unavailable(
                "another trainer's policy has replaced the one that this call began with",
            ));
        }
        if self.has_begun && self.rest.grammar.is_some() {
            return Err(unavailable(
                "the trainer went away in the middle of a reply under a grammar",
            ));
        }
        Ok(RemoteSequence::start(link, self.rest.clone()))
    }
}
