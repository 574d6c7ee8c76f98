//! An OpenAI-compatible gateway that stores every call with its prompt ids, response ids and
//! logprobs.
//!
//! Run it as `rllm-gateway serve`, or embed it with [`Gateway::start`] and give it a [`Policy`] to
//! sample from.
//! [`GatewayClient`] reads the [`Trace`]s back.

mod access;
mod app;
mod blocking;
mod budget;
mod call;
mod chat;
mod client;
mod config;
mod dialect;
mod episode;
mod error;
mod export;
mod ids;
mod inference_server;
mod limits;
mod markup;
mod metrics;
mod policy;
mod reply;
mod routes;
mod sampler;
mod server;
mod session;
mod spool;
mod store;
#[cfg(test)]
mod testing;
mod trace;
mod upstream;
mod viewer;
mod wire;
mod workers;

pub use chat::ChatTokenizer;
pub use client::{GatewayClient, NewSession};
pub use config::{GatewayConfig, StoreKind, WorkerConfig, WorkerKind};
pub use sampler::{Finish, Refusal, SampleRequest, SampledToken, Sampler};
pub use server::Gateway;
pub use trace::{LogprobKind, SamplingParams, TokenCounts, Trace, TraceStatus};
pub use upstream::generate::Policy;

/// Shared with the workspace's other crates. Internal: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::chat::{Flaw, RenderedTranscript, TokenizerFiles, Transcript};
    pub use crate::client::{EndedSession, FeedPage, UnreadableSession};
    pub use crate::episode::rows::{MergedRow, ReplySpan, merge_call};
    pub use crate::episode::step::{DEFAULT_TRAJECTORY, RecordedStep};
    pub use crate::error::TOO_MANY_CALLS;
    pub use crate::export::chat::{ChatCounts, ChatRow, ChatSelection, conversations};
    pub use crate::export::export;
    pub use crate::ids::encode as encode_id;
    pub use crate::inference_server::{
        Engine, InferenceServer, SampleError, ServedModels, ServerTokens,
    };
    pub use crate::policy::protocol::Registration;
    pub use crate::policy::takeover::wait_until_vacant;
    pub use crate::policy::trainer_side::RegisteredPolicy;
    pub use crate::trace::{Branch, CallError, Prefix, Shared};
    pub use crate::wire::json::{lossy as parse_json_lossily, open_list, write as write_json};

    /// How a dataset's row is read as a task.
    pub mod row {
        pub use crate::episode::task::RowTask;
        pub use crate::episode::task::fields::{
            Row, filled, is_among, is_blank, is_same_name, key_of, lookup, parse_json_text, respell,
        };
        pub use crate::episode::task::instruction::{
            FieldChoices, INSTRUCTION_FIELDS, Instruction,
        };
        pub use crate::episode::task::messages::{
            Conversation, message, read_history, read_messages,
        };
        pub use crate::episode::task::reference::{REFERENCE_FIELDS, Reference, ReferenceSource};
    }

    /// What a run's viewer is made of.
    pub mod viewer {
        pub use crate::store::CallCounts;
        pub use crate::viewer::messages::text_of;
        pub use crate::viewer::rows::{Row, preview};
        pub use crate::viewer::run::{LogRows, LoggedEpisode, Run, RunLogs};
        pub use crate::viewer::standalone::RunViewer;
        pub use crate::viewer::{Call, Conversation};
    }
}
