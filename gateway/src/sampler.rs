//! The token-level interface between the gateway and a model.

use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};

use crate::trace::LogprobKind;

/// Something that continues token ids. The gateway does all the work with text.
pub trait Sampler: Send + Sync {
    /// Starts one sequence. Its last token has a [`SampledToken::finish`]. Dropping the stream
    /// cancels it.
    fn sample(&self, request: SampleRequest) -> BoxStream<'static, anyhow::Result<SampledToken>>;

    /// The most tokens that a prompt and its reply may have together.
    fn context_length(&self) -> usize;

    /// The distribution that this sampler's logprobs come from.
    fn logprob_kind(&self) -> LogprobKind {
        LogprobKind::Tempered
    }

    /// Whether it honours [`SampleRequest::grammar`]. If not, a schema is shown in the prompt
    /// and a forced call is begun there.
    fn takes_grammars(&self) -> bool {
        false
    }

    /// Whether whoever trains on its replies scores each token under its grammar's mask. If not, a
    /// reply under a grammar is marked as untrainable.
    fn grammars_are_replayed(&self) -> bool {
        false
    }
}

/// A sampler's error for a request that can never work, which the client gets as a 400.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// One sequence to sample. The gateway has checked every value.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SampleRequest {
    /// Never empty.
    pub prompt: Vec<u32>,
    /// At least 1, and within the context.
    pub max_tokens: usize,
    /// 0 picks the likeliest token.
    pub temperature: f64,
    /// In (0, 1].
    pub top_p: f64,
    /// `None` keeps the whole vocabulary.
    pub top_k: Option<usize>,
    /// The same seed, prompt and weights give the same reply.
    pub seed: u64,
    /// Ids that end the reply. The one that was sampled is its last token.
    pub stop_tokens: Vec<u32>,
    /// What the reply's text must match, in llguidance's Lark syntax.
    pub grammar: Option<String>,
    /// The session that asks. Its prompts extend one another, so one cache should serve them all.
    #[serde(default)]
    pub session: Option<String>,
}

impl SampleRequest {
    /// Plain sampling at temperature 1.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Self {
            prompt,
            max_tokens,
            temperature: 1.0,
            top_p: 1.0,
            top_k: None,
            seed: 0,
            stop_tokens: Vec::new(),
            grammar: None,
            session: None,
        }
    }
}

/// One token of a reply.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct SampledToken {
    /// The token.
    pub id: u32,
    /// Its log-probability.
    pub logprob: f64,
    /// The weights that sampled it, if they have a version.
    pub weight_version: Option<i64>,
    /// Set on the last token.
    pub finish: Option<Finish>,
}

impl SampledToken {
    /// A token with all its fields.
    pub fn new(id: u32, logprob: f64, weight_version: Option<i64>, finish: Option<Finish>) -> Self {
        Self {
            id,
            logprob,
            weight_version,
            finish,
        }
    }
}

/// Why a sequence ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Finish {
    /// A stop token was sampled.
    Stop,
    /// `max_tokens` was reached.
    Length,
}
