//! Makes one episode of what an agent returned and what the gateway recorded.

use rllm_gateway::Trace;

use super::Runner;
use super::ending::{self, Ending, is_delivered};
use super::enrich::{DeliveredCall, enrich};
use super::failure::Failure;
use crate::episode::Episode;
use crate::prompts::Prompts;

/// Why a session gives no episode to score.
pub(super) enum AssemblyError {
    /// The agent or its last call failed, or its steps do not match its calls.
    Failed(Failure),
    /// The run's own policy gave a trace that cannot be trained on.
    Untrainable(anyhow::Error),
}

impl Runner {
    /// Whether all delivered replies came from this run's policy.
    pub(super) fn has_sampled(&self, traces: &[Trace]) -> bool {
        // A gateway of the run's own serves nothing else.
        if self.config.gateway.is_none() {
            return true;
        }
        let mut delivered = traces.iter().filter(|trace| is_delivered(trace));
        delivered.all(|trace| trace.run() == Some(&self.run))
    }

    /// Fills the episode that the agent `returned` with its calls, and with `blank`'s id and task.
    pub(super) fn assemble(
        &self,
        returned: Result<Episode, Failure>,
        blank: &Episode,
        traces: Vec<Trace>,
        prompts: &Prompts,
        for_training: bool,
    ) -> Result<Ending, AssemblyError> {
        let Ending {
            mut episode,
            mishap,
        } = ending::decide(returned, &traces, &self.config.workflow)
            .map_err(AssemblyError::Failed)?;
        episode.id = blank.id.clone();
        episode.task = blank.task.clone();

        let must_be_trainable = for_training && !self.tolerates_untrainable;
        let mut calls = Vec::new();
        for trace in traces.into_iter().filter(is_delivered) {
            let call = DeliveredCall::from_trace(trace, prompts, must_be_trainable);
            calls.push(call.map_err(AssemblyError::Untrainable)?);
        }
        enrich(&mut episode, calls, prompts)
            .map_err(|error| AssemblyError::Failed(error.into()))?;

        // A trajectory's last call shows the whole conversation. The traces keep the others.
        for trajectory in &mut episode.trajectories {
            if let Some(last) = trajectory.steps.last_mut() {
                last.input = prompts.input(&last.id).into();
            }
        }
        Ok(Ending { episode, mishap })
    }
}

/// Returns the versions of the weights that sampled the delivered replies.
pub(super) fn delivered_versions(traces: &[Trace]) -> Vec<i64> {
    traces
        .iter()
        .filter(|trace| is_delivered(trace))
        .flat_map(Trace::weight_versions)
        .collect()
}
