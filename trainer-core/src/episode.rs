//! What an agent is given, and what it did: tasks, episodes, trajectories and steps.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use rllm_sandbox::Sandbox;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

/// The fields of a task's metadata that may hold its right answer.
pub const REFERENCE_FIELDS: [&str; 3] = rllm_gateway::internal::row::REFERENCE_FIELDS;

/// One row of a dataset.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Task {
    /// The row's `id`, or its index if it has none.
    pub id: String,
    /// What the agent is asked, as text or as a list of chat messages.
    pub instruction: Value,
    /// The whole row. An agent gets it without `data.hidden_fields`.
    pub metadata: Map<String, Value>,
}

impl Task {
    /// A task without metadata.
    pub fn new(id: impl Into<String>, instruction: impl Into<Value>) -> Self {
        Self {
            id: id.into(),
            instruction: instruction.into(),
            metadata: Map::new(),
        }
    }

    /// The instruction as chat messages.
    pub fn messages(&self) -> Vec<Value> {
        match &self.instruction {
            Value::Array(messages) => messages.clone(),
            text => vec![json!({"role": "user", "content": text})],
        }
    }

    /// The instruction as text. The contents of several messages are joined by blank lines.
    pub fn text(&self) -> String {
        fn text_of(value: &Value) -> String {
            match value {
                Value::String(text) => text.clone(),
                Value::Array(parts) => parts.iter().map(text_of).collect::<Vec<_>>().join("\n\n"),
                Value::Object(part) => part
                    .get("content")
                    .or(part.get("text"))
                    .map(text_of)
                    .unwrap_or_default(),
                _ => String::new(),
            }
        }
        text_of(&self.instruction)
    }
}

/// One rollout of an agent on a task.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Episode {
    /// The gateway session that it ran in.
    #[serde(deserialize_with = "null_as_default")]
    pub id: String,
    /// The task that the agent worked on. The trainer sets it.
    #[serde(skip_deserializing)]
    pub task: Task,
    /// A trajectory for each role. An agent may leave this empty, and the trainer fills it from the
    /// gateway.
    #[serde(deserialize_with = "null_as_default")]
    pub trajectories: Vec<Trajectory>,
    /// What the agent produced. The built-in evaluators read `answer`.
    #[serde(deserialize_with = "null_as_default")]
    pub artifacts: Map<String, Value>,
    /// The episode's score, once it has one.
    pub reward: Option<f64>,
    /// Whether the evaluator took the task as solved.
    #[serde(deserialize_with = "null_as_default")]
    pub is_correct: bool,
    /// Why the episode ended.
    pub termination_reason: Option<TerminationReason>,
    /// Numbers whose means are logged.
    #[serde(deserialize_with = "null_as_default")]
    pub metrics: BTreeMap<String, f64>,
    /// Whatever else the agent or the evaluator wants in the log.
    #[serde(deserialize_with = "null_as_default")]
    pub metadata: Map<String, Value>,
    /// The rollout's own folder, while the episode is being scored in a run with a sandbox.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub workdir: Option<PathBuf>,
    #[doc(hidden)]
    #[serde(skip)]
    pub sandbox: Option<Arc<Sandbox>>,
}

impl Episode {
    /// An episode that ended with this answer.
    pub fn with_answer(answer: impl Into<Value>) -> Self {
        Self {
            artifacts: Map::from_iter([("answer".into(), answer.into())]),
            ..Self::default()
        }
    }

    /// Returns `artifacts.answer`, unless it is missing or null.
    pub fn answer(&self) -> Option<&Value> {
        self.artifacts
            .get("answer")
            .filter(|answer| !answer.is_null())
    }

    /// Makes an episode that has only its id and its task.
    pub(crate) fn blank(id: String, task: Task) -> Self {
        Self {
            id,
            task,
            ..Self::default()
        }
    }

    /// Returns what the episode failed with, if that left it without a reward.
    pub(crate) fn error(&self) -> Option<&str> {
        if self.reward.is_some() {
            return None;
        }
        self.metadata.get("error")?.as_str()
    }

    /// Returns the steps of all trajectories.
    pub(crate) fn all_steps(&self) -> impl Iterator<Item = &Step> {
        self.trajectories
            .iter()
            .flat_map(|trajectory| &trajectory.steps)
    }
}

/// One role's model calls in an episode.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Trajectory {
    /// An id that tells apart trajectories of one name.
    #[serde(deserialize_with = "null_as_default")]
    pub uid: String,
    /// The role's name. Trajectories of one name on one task are compared with each other.
    #[serde(deserialize_with = "null_as_default")]
    pub name: String,
    /// The calls, oldest first.
    #[serde(deserialize_with = "null_as_default")]
    pub steps: Vec<Step>,
    /// The trajectory's score, once it has one.
    pub reward: Option<f64>,
    /// The trajectory's advantage. The trainer sets it, unless the trajectory is left out of
    /// training.
    #[serde(skip_deserializing)]
    pub advantage: Option<f64>,
    /// This role's own answer, if it has one.
    pub output: Value,
    /// Parts of the score, for the log.
    #[serde(deserialize_with = "null_as_default")]
    pub signals: BTreeMap<String, f64>,
    /// Whatever else the agent wants in the log.
    #[serde(deserialize_with = "null_as_default")]
    pub metadata: Map<String, Value>,
}

impl Trajectory {
    /// A trajectory that takes the calls made under its name.
    pub fn named(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }
}

/// One model call.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Step {
    /// From an agent, the `id` of the reply that this step stands for, unless `output` shows that
    /// reply. From then on, the id of its trace.
    #[serde(deserialize_with = "null_as_default")]
    pub id: String,
    /// The messages that were sent.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub input: Value,
    /// The message that came back.
    pub output: Value,
    /// What the agent made of the reply.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub action: Value,
    /// This call's own reward, for `algorithm.credit: step`.
    pub reward: Option<f64>,
    /// Whether this is the last step of its trajectory.
    #[serde(deserialize_with = "null_as_default")]
    pub done: bool,
    /// Holds `finish_reason`, the trace's metadata, and whatever the agent put there.
    #[serde(deserialize_with = "null_as_default")]
    pub metadata: Map<String, Value>,
    /// The ids that the model saw. Token data comes from the gateway, never from an agent.
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    pub prompt_ids: Vec<u32>,
    /// The ids that the model sampled.
    #[serde(skip_deserializing)]
    pub response_ids: Vec<u32>,
    /// The log-probability of each sampled id. A reply that was sampled under a constraint that
    /// training cannot replay has none, and gets no loss.
    #[serde(skip_deserializing)]
    pub logprobs: Vec<f32>,
    /// The grammar that the reply was sampled under, and is scored under.
    #[serde(skip)]
    pub(crate) grammar: Option<Arc<str>>,
    /// The step's advantage. The trainer sets it, except with `algorithm.credit: precomputed`.
    pub advantage: Option<StepAdvantage>,
    /// The version of the weights that sampled the reply.
    #[serde(skip_deserializing)]
    pub weight_version: Option<i64>,
}

impl Step {
    /// The step that stands for the reply with this `id`.
    pub fn for_reply(id: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            ..Self::default()
        }
    }
}

/// The advantage of a step's sampled tokens.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "a number, or a list with a number for each sampled token"
)]
#[non_exhaustive]
pub enum StepAdvantage {
    /// Every token has this advantage.
    Uniform(f64),
    /// Each token has an advantage of its own.
    PerToken(Vec<f64>),
}

/// Why an episode ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TerminationReason {
    /// The agent finished.
    EnvDone,
    /// The agent's last prompt did not fit.
    MaxPromptLengthExceeded,
    /// The model's last reply was cut off.
    MaxResponseLengthExceeded,
    /// The agent gave up after too many turns.
    MaxTurnsExceeded,
    /// The agent ran for longer than `workflow.timeout_s`.
    Timeout,
    /// The agent or its evaluator failed.
    Error,
    /// The agent does not know.
    Unknown,
}

/// Reads null as the default, since most languages write an unset field as null.
pub(crate) fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}
