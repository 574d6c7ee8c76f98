//! Trains an agent with reinforcement learning, on any [`Backend`].
//!
//! An [`AgentFlow`] works on a [`Task`] and calls its model through the gateway. An [`Evaluator`]
//! scores the [`Episode`]. The [`AgentTrainer`] turns the recorded calls into token rows and
//! updates the weights.

mod adapters;
mod advantage;
mod backend;
pub mod config;
mod dataset;
mod disk;
mod episode;
mod flow;
mod inference;
mod metrics;
mod objective;
mod position;
mod progress;
mod prompts;
mod rollout;
mod run_folder;
mod sandboxes;
mod saved_model;
mod source;
mod teacher;
mod trackers;
mod trainer;
mod update;

/// The macro that implementations of this crate's traits need.
pub use async_trait::async_trait;
pub use backend::{
    Adam, Backend, BackendProvider, Batch, GrammarSpan, Logprobs, Loss, Row, Target, Weights,
};
pub use config::TrainConfig;
pub use episode::{Episode, Step, StepAdvantage, Task, TerminationReason, Trajectory};
pub use flow::{AgentConfig, AgentFlow, EvalOutput, Evaluator, GroupEvaluator, Retry, Signal};
pub use metrics::Metrics;
pub use progress::{Phase, Progress};
pub use saved_model::export;
pub use trainer::{AgentTrainer, Finding, Report, Severity, Subject, Summary, Validation};

/// Shared with the workspace's other crates. Internal: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::adapters::{
        ADAPTER_SETTINGS, ADAPTER_WEIGHTS, Adapter, AdapterHost, AdapterSettings, Lora, Snapshot,
        Start,
    };
    pub use crate::backend::Gpus;
    pub use crate::dataset::REASONING_GYM;
    pub use crate::episode::REFERENCE_FIELDS;
    pub use crate::flow::{AgentForm, room};
    pub use crate::prompts::Prompts;
    pub use crate::run_folder::{Checksums, Purpose, runs_to_view, settings_of_run};
    pub use crate::sandboxes::harbor_task;
    pub use crate::saved_model::{RemoteCheckpoint, Resolved};
}
