//! The two traits that users implement: an agent, and what scores it.

mod pauses;
pub mod room;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use rllm_sandbox::Sandbox;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

pub(crate) use self::pauses::Pauses;
use crate::episode::{Episode, StepAdvantage, Task, null_as_default};
use crate::prompts::Prompts;

/// An agent. It calls an OpenAI-compatible API at [`AgentConfig::base_url`] and never sees a token.
#[async_trait]
pub trait AgentFlow: Send + Sync {
    /// Works on one task. The future is dropped at the deadline.
    ///
    /// An error that follows a reply is taken for the model's doing, and gets
    /// `workflow.error_reward`. One that holds a [`Retry`] is retried in a new session.
    async fn run(&self, task: &Task, config: &AgentConfig) -> Result<Episode>;

    /// Says why the agent could never work on `task`, which here has its hidden fields. It is asked
    /// about every task before any long work.
    fn check(&self, _task: &Task) -> Result<()> {
        Ok(())
    }

    /// Whether the agent reads nothing of a task but its instruction, and so needs one.
    #[doc(hidden)]
    fn reads_only_the_instruction(&self) -> bool {
        false
    }

    /// Where it runs, which decides what a sandbox must show and can protect.
    #[doc(hidden)]
    fn form(&self) -> AgentForm {
        AgentForm::InProcess
    }
}

/// Where an agent runs.
#[derive(Debug, PartialEq)]
pub enum AgentForm {
    /// In the trainer.
    InProcess,
    /// As a command, in the sandbox if there is one. It needs these paths of this machine.
    Command(Vec<PathBuf>),
    /// As a Python function, outside any sandbox.
    Function,
    /// Behind a URL.
    Service,
}

/// Marks an agent's error as no fault of the model, so that the rollout is tried again.
///
/// Return it as the error, or add it to one: `database.connect().await.context(Retry)?`.
#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("the failure may be temporary")]
pub struct Retry;

/// Scores episodes.
#[async_trait]
pub trait Evaluator: Send + Sync {
    /// Scores one episode. `task` has its hidden fields, and `episode` has its steps. An error
    /// leaves the episode out of training.
    ///
    /// Every step repeats the conversation before it, unless `workflow.compact_episodes` is set.
    async fn evaluate(&self, task: &Task, episode: &Episode) -> Result<EvalOutput>;

    /// Scores an episode whose prompts are held apart. The trainer calls this one, so an evaluator
    /// that overrides it never has every prompt in memory at once.
    #[doc(hidden)]
    async fn evaluate_compact(
        &self,
        episode: &Episode,
        prompts: &Arc<Prompts>,
    ) -> Result<EvalOutput> {
        self.evaluate(&episode.task, &prompts.fill(episode)).await
    }

    /// Says why `task` could never be scored. It is asked about every task before any long work.
    fn check(&self, _task: &Task) -> Result<()> {
        Ok(())
    }

    /// Says why a right answer to `task` may never be rewarded, if the run can go on all the same.
    #[doc(hidden)]
    fn warning(&self, _task: &Task) -> Option<String> {
        None
    }

    /// Its own files, which a sandbox hides from the agent.
    #[doc(hidden)]
    fn files(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// The programs and packages of this machine that it needs in the sandbox.
    #[doc(hidden)]
    fn tools(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Whether it works through the episode's sandbox, and so needs no folder outside.
    #[doc(hidden)]
    fn runs_in_sandbox(&self) -> bool {
        false
    }
}

/// Scores all episodes of one task together, as when it ranks them.
#[async_trait]
pub trait GroupEvaluator: Send + Sync {
    /// Returns a score for each episode, in their order. An error leaves them all out of training.
    ///
    /// Only the last step of each trajectory has `input`. If the run has an [`Evaluator`] too, each
    /// episode has that one's reward, which the score replaces.
    async fn evaluate_group(&self, task: &Task, episodes: &[&Episode]) -> Result<Vec<EvalOutput>>;

    /// Its own files, which a sandbox hides from the agent.
    #[doc(hidden)]
    fn files(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}

/// How an agent reaches its model in one rollout.
#[derive(Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AgentConfig {
    /// The session's OpenAI-compatible endpoint. It ends in `/v1`.
    pub base_url: String,
    /// A key that reaches this session's inference routes and nothing else.
    pub api_key: String,
    /// The model's name.
    pub model: String,
    /// The id of the gateway session.
    pub session_uid: String,
    /// Whether the rollout only measures, and is not trained on.
    pub is_validation: bool,
    /// The rollout's own folder, if the run has a sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workdir: Option<PathBuf>,
    #[doc(hidden)]
    #[serde(skip)]
    pub sandbox: Option<Arc<Sandbox>>,
}

impl AgentConfig {
    /// The endpoint whose calls go to the trajectory called `name`.
    pub fn base_url_for(&self, name: &str) -> String {
        let session = self.base_url.strip_suffix("/v1").unwrap_or(&self.base_url);
        format!(
            "{session}/agents/{}/v1",
            rllm_gateway::internal::encode_id(name)
        )
    }
}

/// An episode's score.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct EvalOutput {
    /// The reward of every trajectory that `trajectories` does not name.
    pub reward: f64,
    /// Whether the task was solved. If it is unset, a reward above 0 counts as solved.
    #[serde(default)]
    pub is_correct: Option<bool>,
    /// Parts of the score, whose means are logged.
    #[serde(default, deserialize_with = "signals")]
    pub signals: Vec<Signal>,
    /// Rewards by a trajectory's `uid` or name.
    #[serde(default, deserialize_with = "null_as_default")]
    pub trajectories: BTreeMap<String, f64>,
    /// Rewards by a step's `id`, for `algorithm.credit: step`.
    #[serde(default, deserialize_with = "null_as_default")]
    pub steps: BTreeMap<String, f64>,
    /// Advantages by a step's `id`, for `algorithm.credit: precomputed`.
    #[serde(default, deserialize_with = "null_as_default")]
    pub advantages: BTreeMap<String, StepAdvantage>,
    /// Why the episode got this score. It is saved with the episode.
    #[serde(default)]
    pub reason: Option<String>,
    /// Fields to add to the episode's metadata.
    #[serde(default, deserialize_with = "null_as_default")]
    pub metadata: Map<String, Value>,
}

impl From<f64> for EvalOutput {
    fn from(reward: f64) -> Self {
        Self {
            reward,
            ..Self::default()
        }
    }
}

impl From<bool> for EvalOutput {
    fn from(is_correct: bool) -> Self {
        f64::from(is_correct).into()
    }
}

/// A named part of a score.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Signal {
    /// The signal's name in the metrics, after `signal/`.
    pub name: String,
    /// The signal's value in this episode.
    pub value: f64,
}

impl Signal {
    /// A signal with both its fields.
    pub fn new(name: impl Into<String>, value: f64) -> Self {
        Self {
            name: name.into(),
            value,
        }
    }
}

/// Reads signals that are written as a list or as a map.
fn signals<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Signal>, D::Error> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "signals must be a list of {name, value} or a map from names to numbers"
    )]
    enum Written {
        List(Option<Vec<Signal>>),
        Map(BTreeMap<String, f64>),
    }
    Ok(match Written::deserialize(from)? {
        Written::List(signals) => signals.unwrap_or_default(),
        Written::Map(signals) => signals
            .into_iter()
            .map(|(name, value)| Signal { name, value })
            .collect(),
    })
}
