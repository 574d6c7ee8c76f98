//! The ways in which a rollout fails, and how many failures a run puts up with.

use anyhow::{Result, bail};

use super::{Rollout, ScoredGroup};
use crate::config::WorkflowConfig;
use crate::episode::TerminationReason;

/// The run was asked to stop.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub(crate) struct Interrupted;

/// Something went wrong in one rollout, which the run can do without.
pub(super) struct Failure {
    pub reason: TerminationReason,
    pub cause: anyhow::Error,
}

impl From<anyhow::Error> for Failure {
    fn from(cause: anyhow::Error) -> Self {
        Self {
            reason: TerminationReason::Error,
            cause,
        }
    }
}

/// Counts a step's rollouts, which `workflow.max_failed_fraction` is a share of.
pub(crate) struct Tally {
    pub planned: usize,
    pub ended: usize,
    failed: usize,
}

impl Tally {
    pub fn new(planned: usize) -> Self {
        Self {
            planned,
            ended: 0,
            failed: 0,
        }
    }

    /// Counts the rollouts that had to wait for their group evaluator.
    pub fn count_scored(&mut self, group: &ScoredGroup, workflow: &WorkflowConfig) -> Result<()> {
        let mut places = group.shown.iter();
        places.try_for_each(|place| self.count(&group.rollouts[*place], workflow))
    }

    /// Counts a rollout that has ended, and returns an error once too many have failed.
    pub fn count(&mut self, rollout: &Rollout, workflow: &WorkflowConfig) -> Result<()> {
        self.ended += 1;
        let Some(error) = rollout.episode.error() else {
            return Ok(());
        };
        self.failed += 1;

        let failed = self.failed;
        let total = self.planned.max(self.ended);
        let task = &rollout.episode.task.id;
        if failed as f64 > workflow.max_failed_fraction * total as f64 {
            bail!(
                "{failed} of {total} rollouts failed (see `workflow.max_failed_fraction`); \
                 on task {task}: {error}"
            );
        }
        if failed == 1 {
            tracing::warn!("a rollout on task {task} failed, and has no reward: {error}");
        }
        Ok(())
    }
}

/// Fails if no rollout got past its agent. A broken agent is then likelier than a weak model.
pub(crate) fn check_not_all_failed<'a>(
    rollouts: impl Iterator<Item = &'a Rollout> + Clone,
    workflow: &WorkflowConfig,
) -> Result<()> {
    if workflow.max_failed_fraction >= 1.0 {
        return Ok(());
    }
    let has_failed =
        |rollout: &Rollout| rollout.episode.error().is_some() || rollout.agent_error().is_some();
    if !rollouts.clone().all(has_failed) {
        return Ok(());
    }
    for rollout in rollouts.clone() {
        if let Some(error) = rollout.agent_error() {
            bail!(
                "all {} rollouts failed (to go on all the same, set \
                 `workflow.max_failed_fraction=1`); on task {}: {error}",
                rollouts.count(),
                rollout.episode.task.id
            );
        }
    }
    Ok(())
}
