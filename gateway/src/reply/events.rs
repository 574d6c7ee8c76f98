//! What happens in a reply, in no dialect's words. Upstreams make these, and dialects encode them.

use crate::trace::TokenCounts;

/// A reply is `Started`, any number of deltas, and `Ended`. A whole one has one delta a choice.
#[derive(Debug)]
pub(crate) enum ReplyEvent {
    Started {
        id: String,
        model: String,
        /// The prompt, if the client asked for token ids.
        prompt_ids: Option<Vec<u32>>,
    },
    Delta(Delta),
    /// The upstream has nothing new, and keeps the connection open.
    KeepAlive,
    /// It is sent only once the call is stored.
    Ended {
        /// It is `None` for a stream whose client did not ask for it.
        usage: Option<TokenCounts>,
    },
}

/// What one choice has gained.
#[derive(Debug, Default)]
pub(crate) struct Delta {
    pub choice: usize,
    pub parts: Vec<Part>,
    /// The new tokens, if the client asked for logprobs.
    pub logprobs: Option<Vec<TokenLogprob>>,
    /// The new ids, if the client asked for them.
    pub token_ids: Option<Vec<u32>>,
    /// It is set in the choice's last delta.
    pub ending: Option<Ending>,
}

#[derive(Debug)]
pub(crate) enum Part {
    Reasoning(String),
    Text(String),
    /// Tool calls come whole, in a choice's last delta.
    ToolCall(ToolCall),
}

#[derive(Debug)]
pub(crate) struct ToolCall {
    pub id: String,
    pub name: String,
    /// The arguments as the model wrote them, which is usually a JSON object.
    pub arguments: String,
    /// Whether a Chat request defined the tool as one that takes free text.
    pub is_custom: bool,
}

#[derive(Debug)]
pub(crate) struct TokenLogprob {
    pub text: String,
    pub logprob: f64,
}

/// Why a choice ended.
#[derive(Debug, Default)]
pub(crate) struct Ending {
    /// One of Chat Completions' reasons, such as `stop` or `length`, or a worker's own.
    pub finish_reason: Option<String>,
    /// The stop string that ended it, if one did.
    pub matched_stop: Option<String>,
}
