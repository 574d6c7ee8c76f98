//! Runs an agent on tasks through the gateway, and scores what it did. A failed rollout is a value.

mod attempt;
mod enrich;
mod score;

use std::sync::Arc;

use anyhow::{Result, bail};
use rllm_gateway::GatewayClient;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub(crate) use self::enrich::DEFAULT_NAME;
use crate::config::TrainConfig;
use crate::episode::{Episode, Task};
use crate::flow::{AgentFlow, Evaluator};
use crate::progress::{Phase, Progress};
use crate::rows::MergedRow;

pub(crate) struct Runner {
    pub config: Arc<TrainConfig>,
    pub gateway: GatewayClient,
    pub flow: Arc<dyn AgentFlow>,
    pub evaluator: Option<Arc<dyn Evaluator>>,
    pub progress: Arc<dyn Progress>,
    pub stop: CancellationToken,
}

/// One rollout to run.
pub(crate) struct Job {
    pub task: Arc<Task>,
    /// The task's row. Unlike its id, no other task has it.
    pub row: usize,
    pub step: usize,
    /// Tells this rollout's samples from all others of the run.
    pub seed: u64,
    pub is_validation: bool,
}

pub(crate) struct Rollout {
    pub row: usize,
    /// It has no reward if the rollout failed. Its steps have given their prompts to `rows`.
    pub episode: Episode,
    /// For each trajectory.
    pub rows: Vec<Vec<MergedRow>>,
    pub retries: usize,
}

/// A step's rollouts so far, which `workflow.max_failed_fraction` is a share of.
#[derive(Default)]
pub(crate) struct Tally {
    planned: usize,
    failed: usize,
}

/// The run was asked to stop.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub(crate) struct Interrupted;

impl Runner {
    /// Runs `total` jobs and returns their rollouts in order. No agent outlives the call.
    pub async fn run(
        self: &Arc<Self>,
        phase: Phase,
        (total, tally): (usize, &mut Tally),
        jobs: impl Iterator<Item = Result<Job>>,
    ) -> Result<Vec<Rollout>> {
        let mut running = JoinSet::new();
        let result = self.stop.run_until_cancelled(self.drive(&mut running, phase, (total, tally), jobs)).await;
        running.shutdown().await;
        result.ok_or(Interrupted)?
    }

    async fn drive(
        self: &Arc<Self>,
        running: &mut JoinSet<Result<(usize, Rollout)>>,
        phase: Phase,
        (total, tally): (usize, &mut Tally),
        jobs: impl Iterator<Item = Result<Job>>,
    ) -> Result<Vec<Rollout>> {
        let workflow = &self.config.workflow;
        let (mut jobs, mut done) = (jobs.enumerate(), Vec::new());
        tally.planned += total;
        loop {
            self.progress.phase(phase, done.len(), total);
            for (index, job) in jobs.by_ref().take(workflow.n_parallel_tasks - running.len()) {
                let (runner, job) = (Arc::clone(self), job?);
                running.spawn(async move { Ok((index, runner.rollout(job).await?)) });
            }
            let Some(ended) = running.join_next().await else { break };
            let (index, rollout) = ended??;
            if let Some(error) = rollout.error() {
                tally.failed += 1;
                let Tally { planned, failed } = *tally;
                let task = &rollout.episode.task.id;
                if failed as f64 > workflow.max_failed_fraction * planned as f64 {
                    bail!(
                        "{failed} of {planned} rollouts failed (see `workflow.max_failed_fraction`); on task {task}: {error}"
                    );
                }
                if failed == 1 {
                    tracing::warn!("a rollout on task {task} failed and is left out: {error}");
                }
            }
            done.push((index, rollout));
        }
        done.sort_by_key(|(index, _)| *index);
        Ok(done.into_iter().map(|(_, rollout)| rollout).collect())
    }
}

impl Rollout {
    fn error(&self) -> Option<&str> {
        self.episode.metadata.get("error").filter(|_| self.episode.reward.is_none())?.as_str()
    }
}

/// A seed that stands for the run's seed and a place in the run.
pub(crate) fn derive_seed(seed: u64, place: &[usize]) -> u64 {
    let bytes: Vec<u8> = place.iter().flat_map(|part| (*part as u64).to_le_bytes()).collect();
    xxhash_rust::xxh3::xxh3_64_with_seed(&bytes, seed)
}
