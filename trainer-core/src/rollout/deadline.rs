//! Runs a user's agent or evaluator until its deadline.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use rllm_common::open_files;
use rllm_common::process::wait_for_cleanup;
use tokio::time::Instant;

use super::Runner;
use super::failure::Failure;
use crate::episode::{Episode, TerminationReason};
use crate::flow::{Pauses, Retry, room};

/// During a pause, a deadline that is nearly reached is looked at no more often than this.
const SHORTEST_SLEEP: Duration = Duration::from_millis(20);

impl Runner {
    /// Runs an agent. One that passes its deadline may still be cleaning up when this returns.
    pub(super) async fn run_agent(
        &self,
        agent: impl Future<Output = Result<Episode>>,
        tasks_limit: Option<Duration>,
    ) -> Result<Episode, Failure> {
        let shortages = open_files::shortages();
        let returned = match tasks_limit {
            None => self.within_deadline("the agent", agent).await,
            Some(limit) => self.within_tasks_limit(agent, limit).await,
        };
        // A call that could not be accepted left no trace, so nothing else would show it.
        if open_files::shortages() != shortages {
            let cause = anyhow!(
                "the trainer ran out of open files during the rollout. Raise its limit of {} \
                 (`ulimit -n`), or lower `workflow.n_parallel_tasks`",
                open_files::limit()
            );
            return Err(cause.context(Retry).into());
        }
        returned
    }

    /// A task's own time limit is one of its rules, so the agent's work is graded as it then stands.
    async fn within_tasks_limit(
        &self,
        agent: impl Future<Output = Result<Episode>>,
        limit: Duration,
    ) -> Result<Episode, Failure> {
        let ended = tokio::select! {
            biased;
            returned = self.within_deadline("the agent", agent) => Some(returned),
            () = sleep_unpaused(limit, &self.updates) => None,
        };
        let timeout = TerminationReason::Timeout;
        let failure = match ended {
            Some(Err(failure)) if failure.reason == timeout => failure,
            Some(returned) => return returned,
            None => Failure {
                reason: timeout,
                cause: anyhow!("the agent did not finish in the task's {limit:?}"),
            },
        };
        if self.config.workflow.timeout_reward.is_some() {
            return Err(failure);
        }
        Ok(Episode {
            termination_reason: Some(timeout),
            ..Episode::default()
        })
    }

    /// Runs an evaluator. One that passes its deadline has cleaned up when this returns.
    pub(super) async fn run_evaluator<T>(
        &self,
        who: &str,
        evaluation: impl Future<Output = Result<T>>,
    ) -> Result<T, Failure> {
        let failure = match self.within_deadline(who, evaluation).await {
            Ok(output) => return Ok(output),
            Err(failure) => failure,
        };
        wait_if_timed_out(Some(&failure)).await;
        Err(failure)
    }

    /// Runs a user's code, which errors call `who`. Its error, panic or timeout is a failure.
    pub(super) async fn within_deadline<T>(
        &self,
        who: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T, Failure> {
        let seconds = self.config.workflow.timeout_s;
        let ended = tokio::select! {
            biased;
            ended = AssertUnwindSafe(work).catch_unwind() => ended,
            () = sleep_unpaused(Duration::from_secs_f64(seconds), &self.updates) => {
                return Err(Failure {
                    reason: TerminationReason::Timeout,
                    cause: anyhow!("{who} did not finish in {seconds} s (`workflow.timeout_s`)"),
                });
            }
        };
        let Ok(returned) = ended else {
            return Err(anyhow!("{who} panicked").into());
        };
        returned.map_err(|error| error.context(format!("{who} failed")).into())
    }
}

/// Lets a program that passed its deadline clean up, so that the next attempt does not meet it.
pub(super) async fn wait_if_timed_out(failure: Option<&Failure>) {
    if failure.is_some_and(|failure| failure.reason == TerminationReason::Timeout) {
        wait_for_cleanup().await;
    }
}

/// Sleeps for `length`, not counting the trainer's updates or the rollout's waits for memory.
async fn sleep_unpaused(length: Duration, updates: &Pauses) {
    let started = Instant::now();
    let paused_before = updates.total() + room::time_waited();
    let mut left = length;
    while !left.is_zero() {
        tokio::time::sleep(left.max(SHORTEST_SLEEP)).await;
        let elapsed = started.elapsed();
        let paused = (updates.total() + room::time_waited()).saturating_sub(paused_before);
        left = length.saturating_sub(elapsed.saturating_sub(paused));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_deadline_stands_still_during_an_update_and_runs_on_after_it() {
        let updates = Pauses::default();
        let update = updates.begin();
        let length = Duration::from_millis(100);
        let mut deadline = std::pin::pin!(sleep_unpaused(length, &updates));
        let during = tokio::time::timeout(3 * length, &mut deadline).await;
        assert!(during.is_err());

        drop(update);
        let resumed = Instant::now();
        deadline.await;
        assert!(resumed.elapsed() > length * 9 / 10);
    }
}
