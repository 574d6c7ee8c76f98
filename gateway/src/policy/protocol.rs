//! What a trainer and a gateway say to each other. `docs/standalone.md` describes it.
//!
//! The trainer makes every request, so it needs no open port and no address of its own.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::chat::TokenizerFiles;
use crate::sampler::{Finish, Refusal, SampleRequest, SampledToken};
use crate::trace::LogprobKind;

pub(crate) const VERSION: u32 = 1;
/// Each side says something at least this often.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(5);
/// After this long in silence, the other side counts as gone.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// A trainer that has missed two heartbeats gives way to another process of its own run.
pub(super) const TAKEOVER_SILENCE: Duration = Duration::from_secs(12);
/// How often a process that waits to take over looks whether the other is still there.
pub(super) const TAKEOVER_POLL_INTERVAL: Duration = Duration::from_millis(50);
pub(super) const RUN_IS_LIVE: &str = "a trainer is still running at this gateway, which serves one \
    at a time; to train a copy of a run, stop the original or give the copy a gateway of its own";

/// The body of `POST /admin/policy`.
///
/// The fields that [`Policy`](crate::Policy) has too mean the same here.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Registration {
    /// The name of the training run, which stays the same across restarts.
    pub run: String,
    pub model: String,
    pub tokenizer: TokenizerFiles,
    pub context_length: usize,
    pub takes_grammars: bool,
    #[serde(default)]
    pub grammars_are_replayed: bool,
    /// Left out, it is `tempered`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logprob_kind: Option<LogprobKind>,
    pub max_prompt_length: Option<usize>,
    pub token_continuation: bool,
    pub keep_thinking: bool,
    /// These replace those of every call, except in the run's own sessions.
    pub sampling_params: Map<String, Value>,
}

/// What the gateway tells the trainer. Each is one event in the reply to a registration.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum TrainerCommand {
    /// This comes first, and gives the id that the trainer's reports must carry.
    Registered { link: String },
    /// The trainer is to sample a sequence, and report its tokens under this number.
    Sample {
        sequence: u64,
        request: SampleRequest,
    },
    /// Nobody waits for the rest of this sequence.
    Cancel { sequence: u64 },
    /// The gateway is still there.
    Heartbeat,
}

/// The body of `POST /admin/policy/tokens`. One with no events is the trainer's heartbeat.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub link: String,
    pub events: Vec<SampleEvent>,
}

/// What the trainer tells the gateway about a sequence.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum SampleEvent {
    /// The sequence's next token. The last one has a `finish`.
    Token {
        sequence: u64,
        id: u32,
        /// This is null for a value that JSON cannot hold, such as NaN.
        logprob: Option<f64>,
        weight_version: Option<i64>,
        finish: Option<Finish>,
    },
    /// The sequence has failed.
    Error {
        sequence: u64,
        message: String,
        /// Whether the request itself is at fault, so that the client gets a 400.
        is_refusal: bool,
    },
}

impl SampleEvent {
    /// The event that reports one item of a sampler's stream.
    pub fn new(sequence: u64, sampled: anyhow::Result<SampledToken>) -> Self {
        match sampled {
            Ok(token) => Self::Token {
                sequence,
                id: token.id,
                logprob: Some(token.logprob),
                weight_version: token.weight_version,
                finish: token.finish,
            },
            Err(error) => Self::Error {
                sequence,
                message: format!("{error:#}"),
                is_refusal: error.is::<Refusal>(),
            },
        }
    }

    pub fn sequence(&self) -> u64 {
        match self {
            Self::Token { sequence, .. } | Self::Error { sequence, .. } => *sequence,
        }
    }

    /// Whether no more events follow for its sequence.
    pub fn is_last(&self) -> bool {
        match self {
            Self::Token { finish, .. } => finish.is_some(),
            Self::Error { .. } => true,
        }
    }

    /// The item of a sampler's stream that this event reports.
    pub fn into_sampled(self) -> anyhow::Result<SampledToken> {
        match self {
            Self::Token {
                id,
                logprob,
                weight_version,
                finish,
                ..
            } => {
                let logprob = logprob.unwrap_or(f64::NAN);
                Ok(SampledToken::new(id, logprob, weight_version, finish))
            }
            Self::Error {
                message,
                is_refusal: true,
                ..
            } => Err(Refusal(message).into()),
            Self::Error { message, .. } => Err(anyhow::anyhow!(message)),
        }
    }
}
