//! Makes a rollout of a session whose agent ran elsewhere.

use anyhow::{Result, anyhow};
use rllm_gateway::Trace;
use rllm_gateway::internal::EndedSession;
use serde_json::{Map, json};

use super::assemble::{AssemblyError, delivered_versions};
use super::calls::{Calls, is_unreadable};
use super::ending::{Ending, is_delivered};
use super::trim::trim;
use super::{Rollout, Runner};
use crate::episode::{Episode, Task};
use crate::flow::{EvalOutput, Signal};
use crate::position::Lineage;

/// An adopted rollout gets its real row once its group is full.
const NO_ROW: usize = 0;
/// Sampling settings this close are the same one, rounded on its way through JSON.
const SAME_SETTING: f64 = 1e-9;

/// What became of a session whose agent ran elsewhere.
pub(crate) enum Adoption {
    /// It counts as one of the run's rollouts. It has no reward if the run failed on it.
    Accepted(Rollout),
    /// It cannot be trained on, through no fault of the run.
    Skipped(Episode, SkipReason),
}

/// Why a session is not trained on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SkipReason {
    Stale,
    Unfilled,
    NoTaskId,
    NoCalls,
    OtherModel,
    RolledBack,
    OtherSampling,
    Failed,
    Deleted,
    Unreadable,
}

impl Runner {
    /// Reads a session's calls, and scores it unless it came with a score that stands.
    #[tracing::instrument(name = "rollout", level = "debug", skip_all, fields(task = %task.id))]
    pub async fn adopt(
        &self,
        session: EndedSession,
        task: Task,
        lineage: &Lineage,
    ) -> Result<Adoption> {
        let blank = Episode::blank(session.id.clone(), task);
        if let Some(error) = session.error {
            return Ok(unreadable(blank, anyhow!(error)));
        }
        let Calls { traces, prompts } = match Calls::pull(&self.gateway, &session.id).await {
            Err(error) if is_unreadable(&error) => return Ok(unreadable(blank, error)),
            calls => calls?,
        };
        if let Some(reason) = self.reason_to_skip(&blank.task, &traces, lineage) {
            return Ok(Adoption::Skipped(blank, reason));
        }

        let versions = delivered_versions(&traces);
        let returned = Episode {
            artifacts: session.artifacts.clone(),
            ..Episode::default()
        };
        let Ending {
            mut episode,
            mishap,
        } = match self.assemble(Ok(returned), &blank, traces, &prompts, true) {
            Ok(ending) => ending,
            Err(AssemblyError::Failed(failure)) => {
                let rollout = Rollout::failed(NO_ROW, blank, failure);
                return Ok(Adoption::Skipped(rollout.episode, SkipReason::Failed));
            }
            // A resume would meet the same session, so it must not end the run by itself.
            Err(AssemblyError::Untrainable(error)) => {
                return Ok(Adoption::Accepted(Rollout::failed(
                    NO_ROW,
                    blank,
                    error.into(),
                )));
            }
        };

        let was_scored = session.reward.is_some();
        // The run's own evaluator decides, if it has one.
        let given = if self.evaluator.is_some() || self.group_evaluator.is_some() {
            None
        } else {
            given_score(session)
        };
        let mut rollout = match self.score(&mut episode, &prompts, given, false).await {
            Ok(()) => {
                // With only a group evaluator, the episode has no score of its own to send.
                if !was_scored && self.evaluator.is_some() {
                    self.send_score(&episode).await?;
                }
                Rollout::for_training(NO_ROW, episode, &prompts)
            }
            Err(failure) => Rollout::failed(NO_ROW, episode, failure),
        };
        trim(&mut rollout.episode, self.config.workflow.max_logged_mib);
        Ok(Adoption::Accepted(Rollout {
            versions,
            mishap,
            ..rollout
        }))
    }

    fn reason_to_skip(
        &self,
        task: &Task,
        traces: &[Trace],
        lineage: &Lineage,
    ) -> Option<SkipReason> {
        if !traces.iter().any(is_delivered) {
            Some(SkipReason::NoCalls)
        } else if !self.has_sampled(traces) {
            Some(SkipReason::OtherModel)
        } else if lineage.staleness(delivered_versions(traces)).is_none() {
            Some(SkipReason::RolledBack)
        } else if traces.iter().any(|trace| self.is_sampled_otherwise(trace)) {
            Some(SkipReason::OtherSampling)
        } else if task.id.is_empty() && self.config.algorithm.group_size > 1 {
            Some(SkipReason::NoTaskId)
        } else {
            None
        }
    }

    /// A resume can change the settings while sessions wait. The update would then compare their
    /// logprobs with those of another distribution.
    fn is_sampled_otherwise(&self, trace: &Trace) -> bool {
        if !is_delivered(trace) {
            return false;
        }
        let Some(params) = trace.sampling_params else {
            return false;
        };
        let sampling = &self.config.sampling;
        let differs = |used: Option<f64>, wanted: f64| {
            used.is_some_and(|used| (used - wanted).abs() > SAME_SETTING)
        };
        differs(params.temperature, sampling.temperature) || differs(params.top_p, sampling.top_p)
    }

    /// Tells the gateway what the run's evaluator found.
    async fn send_score(&self, episode: &Episode) -> Result<()> {
        let mut rewards = Map::new();
        for trajectory in &episode.trajectories {
            rewards.insert(trajectory.name.clone(), trajectory.reward.into());
        }
        let score = json!({
            "reward": episode.reward,
            "is_correct": episode.is_correct,
            "signals": episode.metrics,
            "trajectories": rewards,
        });
        let id = &episode.id;
        if !self.disk.retry(|| self.gateway.reward(id, &score)).await? {
            tracing::warn!(
                "session {id:?} was also scored by someone else; \
                 it is trained on the evaluator's score"
            );
        }
        Ok(())
    }
}

fn unreadable(blank: Episode, error: anyhow::Error) -> Adoption {
    let rollout = Rollout::failed(NO_ROW, blank, error.into());
    Adoption::Skipped(rollout.episode, SkipReason::Unreadable)
}

/// Returns the score that the session was given at the gateway, if it has one.
fn given_score(session: EndedSession) -> Option<EvalOutput> {
    let mut output = EvalOutput::from(session.reward?);
    output.is_correct = Some(session.is_correct);
    output.trajectories = session.rewards.unwrap_or_default();
    for (name, value) in session.signals.unwrap_or_default() {
        output.signals.push(Signal::new(name, value));
    }
    Some(output)
}
