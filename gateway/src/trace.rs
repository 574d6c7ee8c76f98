//! The record of one model call.

mod facts;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

pub use self::facts::{Branch, CallError};
pub(crate) use self::facts::{CallFacts, SteeredBy};

/// One choice of one model call, with the token ids that the model saw and sampled.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trace {
    /// Unique among all traces.
    pub trace_id: String,
    /// The session that the call was made in.
    pub session_uid: String,
    /// The same value, under the name that rLLM's clients read.
    pub(crate) session_id: String,
    /// The trajectory named in the call's URL, if any.
    pub agent: Option<String>,
    /// The `id` of the reply that the client got.
    pub response_id: Option<String>,
    /// Which choice of that reply this is.
    pub choice_index: u32,
    /// How the call ended.
    pub status: TraceStatus,
    /// The model that answered.
    pub model: String,
    /// The conversation, as Chat Completions messages.
    pub messages: Box<RawValue>,
    /// The ids that the model was given.
    pub prompt_token_ids: Vec<u32>,
    /// The reply, as a Chat Completions message.
    pub response_message: Value,
    /// The ids that the model sampled.
    pub completion_token_ids: Vec<u32>,
    /// One log-probability for each sampled id.
    pub logprobs: Vec<f64>,
    /// Which distribution `logprobs` comes from.
    pub logprob_kind: Option<LogprobKind>,
    /// The settings that the reply was sampled under. Traces of earlier releases have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sampling_params: Option<SamplingParams>,
    /// Expert routing of a mixture-of-experts model, if the worker sent it.
    pub routing_matrices: Option<Value>,
    /// Why sampling stopped. Only complete calls have one.
    pub finish_reason: Option<String>,
    /// The weights that sampled the reply.
    pub weight_version: Option<i64>,
    /// From the request's arrival to the reply's end.
    pub latency_ms: f64,
    /// The sizes of the prompt and the reply.
    pub token_counts: TokenCounts,
    /// When the call was stored, in Unix seconds.
    pub timestamp: f64,
    /// Notes on the call, such as `untrainable` and `error`.
    pub metadata: Map<String, Value>,
    /// The client's request.
    pub raw_request: Box<RawValue>,
    /// A worker's reply without its token data, unless it was streamed.
    pub raw_response: Option<Box<RawValue>>,
    /// In a compact listing, this says what is left out of `messages` and `prompt_token_ids`.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<Shared>,
}

/// What a compact trace has in common with earlier traces of its listing.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Shared {
    /// The messages that come before the trace's own.
    pub messages: Option<Prefix>,
    /// The ids that come before the trace's own. They count through a prompt and then its reply.
    pub token_ids: Option<Prefix>,
}

/// The start of an earlier trace's list.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Prefix {
    /// The id of that trace.
    pub from: String,
    /// How many items are shared.
    pub count: usize,
}

impl Trace {
    /// Why this call cannot be trained on, if it cannot.
    pub fn untrainable(&self) -> Option<&str> {
        self.metadata.get("untrainable")?.as_str()
    }

    /// Whether a grammar, or a setting such as `logit_bias`, limited what could be sampled. Its ids
    /// are exact, but they are no sample of the model's own distribution.
    pub fn is_constrained(&self) -> bool {
        self.metadata.contains_key("constrained")
    }

    /// The grammar that it was sampled under, in llguidance's Lark syntax, if its trainer replays
    /// that. Each logprob is then taken among the tokens that the grammar allowed.
    pub fn grammar(&self) -> Option<&str> {
        self.metadata.get("grammar")?.as_str()
    }

    /// The versions of all weights that had a part in it. There are several if its trainer was
    /// restarted in mid-reply.
    pub fn weight_versions(&self) -> impl Iterator<Item = i64> {
        let later = self
            .metadata
            .get("later_weight_versions")
            .and_then(Value::as_array);
        self.weight_version
            .into_iter()
            .chain(later.into_iter().flatten().filter_map(Value::as_i64))
    }

    /// The code of the error that a failed call ended with, such as `context_length_exceeded`.
    pub fn error_code(&self) -> Option<&str> {
        self.metadata.get("error")?.get("code")?.as_str()
    }

    /// The error that a failed call ended with.
    #[doc(hidden)]
    pub fn error(&self) -> Option<CallError> {
        CallError::deserialize(self.metadata.get("error")?).ok()
    }

    /// Where its prompt left the session's earlier calls, if it did.
    #[doc(hidden)]
    pub fn branch(&self) -> Option<Branch> {
        Branch::deserialize(self.metadata.get("branch")?).ok()
    }

    /// Whether its tools were shown in our format, since the model's template has none.
    #[doc(hidden)]
    pub fn has_generic_tool_format(&self) -> bool {
        self.metadata.contains_key("generic_tool_format")
    }

    /// The training run whose registered policy answered it.
    #[doc(hidden)]
    pub fn run(&self) -> Option<&str> {
        self.metadata.get("run")?.as_str()
    }
}

/// A hash that stands for a conversation up to and including some message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
pub(crate) struct History(pub [u8; 16]);

/// How a call ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TraceStatus {
    /// The whole reply was handed to the client.
    Complete,
    /// The client left before the reply's end.
    Aborted,
    /// The client got an error.
    Failed,
}

/// The distribution that a logprob was read from. The kinds agree at temperature 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LogprobKind {
    /// The model's own, before any sampling setting.
    Raw,
    /// After temperature, before top-k and top-p.
    Tempered,
    /// After every sampling setting.
    Processed,
    /// The server does not say.
    Unknown,
}

/// The settings that shape a sampling distribution. `None` means that the worker chose the value.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SamplingParams {
    /// Logits are divided by it, and 0 picks the likeliest token.
    pub temperature: Option<f64>,
    /// The share of the probability that is kept.
    pub top_p: Option<f64>,
    /// How many tokens are kept, or 0 for all.
    pub top_k: Option<u64>,
    /// Tokens below this share of the likeliest one's probability are left out.
    pub min_p: Option<f64>,
    /// It is 1 where repetition is not penalised.
    pub repetition_penalty: Option<f64>,
    /// It is taken off the logit of each token that has appeared.
    pub presence_penalty: Option<f64>,
    /// It is taken off a token's logit for each time that it has appeared.
    pub frequency_penalty: Option<f64>,
}

impl SamplingParams {
    /// Sampling from the model's own distribution.
    pub(crate) const NEUTRAL: Self = Self {
        temperature: Some(1.0),
        top_p: Some(1.0),
        top_k: Some(0),
        min_p: Some(0.0),
        repetition_penalty: Some(1.0),
        presence_penalty: Some(0.0),
        frequency_penalty: Some(0.0),
    };
}

/// The sizes of a call, in tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenCounts {
    /// Tokens given to the model.
    pub prompt: usize,
    /// Tokens sampled.
    pub completion: usize,
}
