//! Runs one rollout. Each attempt at it is a set-up, the agent, the evaluator and a teardown.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow, ensure};
use rllm_gateway::TraceStatus;
use tokio_util::sync::CancellationToken;

use super::assemble::{AssemblyError, delivered_versions};
use super::calls::{Calls, is_unreadable};
use super::deadline::wait_if_timed_out;
use super::ending::{Ending, Mishap};
use super::environment::Environment;
use super::failure::{Failure, Interrupted};
use super::{Job, Rollout, Runner};
use crate::dataset::visible_task;
use crate::episode::{Episode, Task};
use crate::prompts::Prompts;

/// How an attempt ended, if it did not end the run.
pub(super) enum Outcome {
    /// There is an episode to score. It stands even if the evaluator failed on it.
    Finished(Box<Rollout>),
    /// There is no episode to score, and another attempt may give one.
    Retryable(Failure),
}

impl Runner {
    /// Makes attempts until one finishes or `workflow.retry_limit` is reached.
    ///
    /// Once `cancel` is cancelled, it tears the attempt down and fails with [`Interrupted`].
    pub(super) async fn rollout(&self, job: Job, cancel: &CancellationToken) -> Result<Rollout> {
        let slot = cancel
            .run_until_cancelled(self.slots.acquire())
            .await
            .ok_or(Interrupted)?;
        let _slot = slot?;

        let mut retries = 0;
        let rollout = loop {
            let mut blank =
                Episode::blank(uuid::Uuid::new_v4().to_string(), Task::clone(&job.task));
            match self
                .attempt_with_room(&job, &mut blank, retries, cancel)
                .await?
            {
                Outcome::Finished(rollout) => break *rollout,
                Outcome::Retryable(failure) if retries + 1 < self.config.workflow.retry_limit => {
                    tracing::debug!("retrying task {}: {:#}", job.task.id, failure.cause);
                    retries += 1;
                }
                Outcome::Retryable(failure) => break Rollout::failed(job.row, blank, failure),
            }
        };
        Ok(Rollout { retries, ..rollout })
    }

    /// Once the environment is set up, it is torn down however the attempt ends.
    pub(super) async fn attempt(
        &self,
        job: &Job,
        blank: &Episode,
        retries: usize,
        cancel: &CancellationToken,
    ) -> Result<Outcome> {
        let setting_up = Environment::set_up(self, job, &blank.id, retries);
        let set_up = cancel
            .run_until_cancelled(setting_up)
            .await
            .ok_or(Interrupted)?;
        let mut environment = set_up?;

        let work = self.run_and_score(job, blank, &mut environment);
        let outcome = cancel.run_until_cancelled(work).await;

        environment.tear_down().await;
        outcome.ok_or(Interrupted)?
    }

    async fn run_and_score(
        &self,
        job: &Job,
        blank: &Episode,
        environment: &mut Environment<'_>,
    ) -> Result<Outcome> {
        let flow = self
            .flow
            .as_ref()
            .context("no agent is set: give --agent, or `agent`")?;
        let visible_task = visible_task(&job.task, &self.config.data);

        let gateway_outages = self.gateway_outages.load(Ordering::Relaxed);
        let began = self.server_outages.now();
        let agent = flow.run(&visible_task, &environment.agent_config);
        let returned = self.run_agent(agent).await;
        let calls = environment.final_calls().await;
        wait_if_timed_out(returned.as_ref().err()).await;
        let Calls { traces, prompts } = match calls {
            Err(error) if is_unreadable(&error) => return Ok(Outcome::Retryable(error.into())),
            calls => calls?,
        };

        // A call that found no gateway left no trace, so nothing else would show the lost reply.
        if self.gateway_outages.load(Ordering::Relaxed) != gateway_outages {
            let cause = anyhow!("the gateway was lost during the rollout");
            return Ok(Outcome::Retryable(cause.into()));
        }
        // Calls wait during an outage, so an agent that gives up or times out is not to blame.
        let gave_up = returned.is_err()
            || traces
                .iter()
                .any(|trace| trace.status == TraceStatus::Aborted);
        if gave_up && self.server_outages.any_since(began) {
            let cause = anyhow!("no inference server was in service during the rollout");
            return Ok(Outcome::Retryable(cause.into()));
        }
        ensure!(
            self.has_sampled(&traces),
            "session {} was answered by another model than the run's policy",
            blank.id
        );

        let versions = delivered_versions(&traces);
        let ending = match self.assemble(returned, blank, traces, &prompts, !job.is_validation) {
            Ok(ending) => ending,
            Err(AssemblyError::Failed(failure)) => return Ok(Outcome::Retryable(failure)),
            Err(AssemblyError::Untrainable(error)) => return Err(error),
        };
        let rollout = self.score_ending(job, ending, &prompts).await;
        Ok(Outcome::Finished(Box::new(Rollout {
            versions,
            ..rollout
        })))
    }

    async fn score_ending(&self, job: &Job, ending: Ending, prompts: &Arc<Prompts>) -> Rollout {
        let mut episode = ending.episode;
        if let Some(Mishap::AgentError(error)) = &ending.mishap {
            self.score_agent_error(&mut episode, error);
        } else if let Err(failure) = self
            .score(&mut episode, prompts, None, job.is_validation)
            .await
        {
            return Rollout::failed(job.row, episode, failure);
        }

        let mut rollout = if job.is_validation {
            Rollout::without_rows(job.row, episode)
        } else {
            Rollout::for_training(job.row, episode, prompts)
        };
        if rollout.episode.reward.is_some() {
            rollout.mishap = ending.mishap;
        }
        rollout
    }
}

#[cfg(test)]
mod tests {
    use rllm_gateway::{Gateway, GatewayClient, GatewayConfig};
    use tokio::sync::{Semaphore, mpsc};

    use super::*;
    use crate::flow::{AgentConfig, AgentFlow};
    use crate::rollout::Running;

    /// An agent that tells its session's id and then never ends.
    struct Stuck(mpsc::UnboundedSender<String>);

    #[async_trait::async_trait]
    impl AgentFlow for Stuck {
        async fn run(&self, _: &Task, config: &AgentConfig) -> Result<Episode> {
            self.0.send(config.session_uid.clone())?;
            std::future::pending().await
        }
    }

    #[tokio::test]
    async fn a_rollout_that_is_shut_down_or_dropped_still_closes_its_session() {
        let folder = tempfile::tempdir().unwrap();
        let mut settings = GatewayConfig::default();
        settings.port = 0;
        settings.db_path = Some(folder.path().join("traces.db"));
        let gateway = Gateway::start(settings).await.unwrap();
        let (sender, mut started) = mpsc::unbounded_channel();
        let runner = Arc::new(Runner {
            config: Arc::default(),
            gateway: GatewayClient::new(&gateway.url(), None).unwrap(),
            run: "run".into(),
            gateway_outages: Arc::default(),
            server_outages: Default::default(),
            updates: Default::default(),
            slots: Semaphore::new(1),
            tasks: Default::default(),
            flow: Some(Arc::new(Stuck(sender))),
            evaluator: None,
            group_evaluator: None,
            progress: Arc::new(()),
            stop: CancellationToken::new(),
            disk: Default::default(),
            tolerates_untrainable: false,
            first_agent_error: std::sync::Once::new(),
        });

        for is_dropped in [false, true] {
            let mut running = Running::new();
            let job = Job {
                task: Arc::default(),
                row: 0,
                step: 1,
                seed: 0,
                is_validation: false,
            };
            running.start(&runner, (), job);
            let id = started.recv().await.unwrap();
            if is_dropped {
                drop(running);
                runner.tasks.wait_for_teardown().await;
            } else {
                running.shut_down().await;
            }
            let closed = runner.gateway.ended_sessions("closed", 0).await.unwrap();
            assert!(closed.episodes.iter().any(|session| session.id == id));
        }
        gateway.shutdown().await;
    }
}
