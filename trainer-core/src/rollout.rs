//! Runs an agent on tasks through the gateway, and scores what it did.
//!
//! A rollout that fails is a value, which the run can do without. An `Err` ends the run.

mod adopt;
mod assemble;
mod attempt;
mod calls;
mod deadline;
mod ending;
mod enrich;
mod environment;
mod failure;
mod full_disk;
mod group;
mod group_score;
mod outcomes;
mod pairing;
mod rows;
mod running;
mod sampling;
mod score;
mod trim;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Once};

use anyhow::Result;
use rllm_gateway::GatewayClient;
use rllm_gateway::internal::MergedRow;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub(crate) use self::adopt::{Adoption, SkipReason};
pub(crate) use self::calls::Calls;
pub(crate) use self::ending::Mishap;
use self::failure::Failure;
pub(crate) use self::failure::{Interrupted, Tally, check_not_all_failed};
pub(crate) use self::group::{is_uniform, settle};
pub(crate) use self::group_score::ScoredGroup;
pub(crate) use self::outcomes::count_outcomes;
pub(crate) use self::running::{RolloutTasks, Running};
pub(crate) use self::sampling::{derive_seed, sampling_params};
use crate::config::TrainConfig;
use crate::disk::Disk;
use crate::episode::{Episode, Task};
use crate::flow::{AgentFlow, Evaluator, GroupEvaluator, Pauses};
use crate::inference::Outages;
use crate::progress::{Phase, Progress};
use crate::prompts::Prompts;
use crate::sandboxes::RunSandboxes;

/// What all of a run's rollouts share.
pub(crate) struct Runner {
    pub config: Arc<TrainConfig>,
    pub gateway: GatewayClient,
    /// The run's id.
    pub run: String,
    /// Counts the times that a standalone gateway has been lost.
    pub gateway_outages: Arc<AtomicU64>,
    /// The times at which no inference server could answer.
    pub server_outages: Outages,
    /// The trainer's updates, which do not count against deadlines.
    pub updates: Pauses,
    /// It has a permit for each rollout that may run at once.
    pub slots: Semaphore,
    pub tasks: RolloutTasks,
    /// It is `None` where the agents run elsewhere.
    pub flow: Option<Arc<dyn AgentFlow>>,
    pub evaluator: Option<Arc<dyn Evaluator>>,
    pub group_evaluator: Option<Arc<dyn GroupEvaluator>>,
    pub sandboxes: Option<Arc<RunSandboxes>>,
    pub progress: Arc<dyn Progress>,
    pub stop: CancellationToken,
    pub disk: Arc<Disk>,
    /// A check sets this, so that it can report the traces that would end a run.
    pub tolerates_untrainable: bool,
    /// Agent errors are routine while a model learns, so only the first gets a warning.
    pub first_agent_error: Once,
}

/// One rollout to run.
pub(crate) struct Job {
    pub task: Arc<Task>,
    /// The task's row in the dataset. Unlike its id, no other task has it.
    pub row: usize,
    pub step: usize,
    /// Tells this rollout's samples from all others of the run.
    pub seed: u64,
    pub is_validation: bool,
}

/// A rollout that has ended.
pub(crate) struct Rollout {
    /// Rollouts with the same row are of one task, and are compared with each other.
    pub row: usize,
    /// It has no reward if the rollout failed. Only the last step of a trajectory has `input`.
    pub episode: Episode,
    /// The token rows of each trajectory, if the rollout is to be trained on.
    pub rows: Vec<Vec<MergedRow>>,
    pub retries: usize,
    pub mishap: Option<Mishap>,
    /// The versions of the weights that sampled its replies.
    pub versions: Vec<i64>,
}

impl Runner {
    /// Runs `total` jobs and returns their rollouts in order. The jobs of a task must stand
    /// together. Each agent has been asked to end when it returns.
    pub async fn run(
        self: &Arc<Self>,
        phase: Phase,
        total: usize,
        jobs: impl Iterator<Item = Result<Job>>,
    ) -> Result<Vec<Rollout>> {
        let mut running = Running::new();
        let rollouts = self
            .unless_stopped(self.run_all(&mut running, phase, total, jobs))
            .await;
        running.shut_down().await;
        rollouts
    }

    async fn run_all(
        self: &Arc<Self>,
        running: &mut Running<usize>,
        phase: Phase,
        total: usize,
        jobs: impl Iterator<Item = Result<Job>>,
    ) -> Result<Vec<Rollout>> {
        let workflow = &self.config.workflow;
        let mut jobs = jobs.enumerate();
        let mut tally = Tally::new(total);
        let mut done = Vec::new();
        loop {
            self.progress.phase(phase, done.len(), total);
            let room = workflow.n_parallel_tasks - running.len();
            for (index, job) in jobs.by_ref().take(room) {
                running.start(self, index, job?);
            }
            if running.is_empty() {
                break;
            }
            let ended = running.next().await?;
            if !self.is_shown(&ended.rollout) {
                tally.count(&ended.rollout, workflow)?;
            }
            done.push(ended);
        }
        done.sort_by_key(|ended| ended.key);
        let mut groups: Vec<Vec<Rollout>> = Vec::new();
        for ended in done {
            match groups.last_mut() {
                Some(group) if group[0].row == ended.rollout.row => group.push(ended.rollout),
                _ => groups.push(vec![ended.rollout]),
            }
        }

        let is_validation = phase == Phase::Validation;
        let scoring = groups
            .into_iter()
            .map(|group| self.score_group(group, is_validation));
        let mut rollouts = Vec::new();
        for mut group in futures::future::join_all(scoring).await {
            tally.count_scored(&group, workflow)?;
            settle(&mut group.rollouts, &self.config);
            rollouts.extend(group.rollouts);
        }
        Ok(rollouts)
    }

    /// Does `work`, or fails with [`Interrupted`] if the run is asked to stop first.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.stop
            .run_until_cancelled(work)
            .await
            .ok_or(Interrupted)?
    }
}

impl Rollout {
    /// Returns what the agent failed with, if that was taken for the model's doing.
    pub fn agent_error(&self) -> Option<&str> {
        match &self.mishap {
            Some(Mishap::AgentError(error)) => Some(error),
            _ => None,
        }
    }

    /// Returns the message with which the last prompt was refused, if it did not fit.
    pub fn overflow(&self) -> Option<&str> {
        match &self.mishap {
            Some(Mishap::Overflow(message)) => Some(message),
            _ => None,
        }
    }

    /// Makes the rollout of a scored episode, with the token rows to train on.
    fn for_training(row: usize, episode: Episode, prompts: &Prompts) -> Self {
        match rows::of_episode(&episode, prompts) {
            Ok(rows) => Self {
                rows,
                ..Self::without_rows(row, episode)
            },
            Err(error) => Self::failed(row, episode, error.into()),
        }
    }

    /// Makes a rollout that is logged and not trained on.
    fn without_rows(row: usize, episode: Episode) -> Self {
        Self {
            row,
            episode,
            rows: Vec::new(),
            retries: 0,
            mishap: None,
            versions: Vec::new(),
        }
    }

    /// Makes a rollout whose episode has an error in place of a score.
    fn failed(row: usize, mut episode: Episode, failure: Failure) -> Self {
        score::clear(&mut episode);
        episode.termination_reason = Some(failure.reason);
        let error = format!("{:#}", failure.cause);
        episode.metadata.insert("error".into(), error.into());
        Self::without_rows(row, episode)
    }
}
