//! Runs one rollout. Each attempt at it is a set-up, the agent, the evaluator and a teardown.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow, ensure};
use rllm_gateway::TraceStatus;
use rllm_sandbox::Lost;
use tokio_util::sync::CancellationToken;

use super::assemble::{AssemblyError, delivered_versions};
use super::calls::{Calls, is_unreadable};
use super::deadline::wait_if_timed_out;
use super::ending::{Ending, Mishap};
use super::environment::Environment;
use super::failure::{Failure, Interrupted};
use super::{Job, Rollout, Runner};
use crate::config::Keep;
use crate::dataset::visible_task;
use crate::episode::{Episode, Task, TerminationReason};
use crate::prompts::Prompts;
use crate::sandboxes;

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
        let mut outcome = cancel.run_until_cancelled(work).await;

        let keep_at = match &mut outcome {
            Some(Ok(Outcome::Retryable(_))) if retries + 1 < self.config.workflow.retry_limit => {
                None
            }
            Some(Ok(outcome)) => self.keep_folder(outcome, &blank.id),
            _ => None,
        };
        environment.tear_down(keep_at.as_deref()).await;
        outcome.ok_or(Interrupted)?
    }

    /// Returns where the rollout's folder is to be kept, if it is, and notes that in the outcome.
    fn keep_folder(&self, outcome: &mut Outcome, id: &str) -> Option<PathBuf> {
        let mut has_failed = true;
        let mut is_correct = false;
        if let Outcome::Finished(rollout) = outcome {
            let episode = &rollout.episode;
            has_failed = episode.reward.is_none()
                || rollout.agent_error().is_some()
                || episode.termination_reason == Some(TerminationReason::Timeout);
            is_correct = episode.is_correct;
        }
        let is_kept = match self.config.sandbox.keep {
            Keep::None => false,
            Keep::Failed => has_failed,
            Keep::Wrong => has_failed || !is_correct,
        };
        if !is_kept {
            return None;
        }
        let path = self.sandboxes.as_ref()?.kept_folder(id)?;
        let shown = path.to_string_lossy();
        match outcome {
            Outcome::Finished(rollout) => {
                rollout
                    .episode
                    .metadata
                    .insert("kept_folder".into(), shown.into());
            }
            Outcome::Retryable(failure) => {
                failure.cause = anyhow!("{:#} (its folder is kept in {shown})", failure.cause);
            }
        }
        Some(path)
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
        let mut visible_task = visible_task(&job.task, &self.config.data);
        if self.sandboxes.is_some() {
            sandboxes::hide_fields(&mut visible_task);
        }
        if let Err(failure) = environment.open_sandbox(self, &job.task).await {
            return Ok(Outcome::Retryable(failure));
        }

        let gateway_outages = self.gateway_outages.load(Ordering::Relaxed);
        let began = self.server_outages.now();
        let agent = flow.run(&visible_task, &environment.agent_config);
        let mut returned = self.run_agent(agent, environment.time_limit).await;
        if let Err(error) = environment.end_processes().await {
            return Ok(Outcome::Retryable(error.into()));
        }
        let mut workdir = None;
        match self.hand_over(environment).await {
            Ok(folder) => workdir = folder,
            Err(error) if error.is::<Lost>() => return Ok(Outcome::Retryable(error.into())),
            // Only the agent can have made the folder unreadable.
            Err(error) => returned = Err(error.into()),
        }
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
        let mut ending = match self.assemble(returned, blank, traces, &prompts, !job.is_validation)
        {
            Ok(ending) => ending,
            Err(AssemblyError::Failed(failure)) => return Ok(Outcome::Retryable(failure)),
            Err(AssemblyError::Untrainable(error)) => return Err(error),
        };
        ending.episode.workdir = workdir;
        ending.episode.sandbox = environment.agent_config.sandbox.clone();
        let mut rollout = self.score_ending(job, ending, &prompts).await;
        rollout.episode.workdir = None;
        rollout.episode.sandbox = None;
        Ok(Outcome::Finished(Box::new(Rollout {
            versions,
            ..rollout
        })))
    }

    /// Returns the rollout's folder, if an evaluator outside the sandbox may look into it.
    async fn hand_over(&self, environment: &Environment<'_>) -> Result<Option<PathBuf>> {
        match (&environment.agent_config.sandbox, &self.evaluator) {
            (Some(sandbox), Some(evaluator)) if !evaluator.runs_in_sandbox() => {
                sandbox.hand_over().await.map(Some)
            }
            _ => Ok(None),
        }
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

        // A teacher scores the tokens of validation too.
        let mut rollout = if job.is_validation && self.config.teacher.model.is_none() {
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
            sandboxes: None,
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
