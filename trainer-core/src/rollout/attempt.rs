//! One rollout: attempts in fresh sessions, each under a deadline, then the score.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use rllm_gateway::{Trace, TraceStatus};
use serde_json::{Value, json};

use super::{Job, Rollout, Runner, derive_seed, enrich, score};
use crate::config::Credit;
use crate::dataset::hide;
use crate::episode::{Episode, Task, TerminationReason};
use crate::flow::{AgentConfig, EvalOutput};
use crate::rows;

/// Something went wrong in one rollout, which the run can do without.
struct Failure {
    reason: TerminationReason,
    cause: anyhow::Error,
}

impl From<anyhow::Error> for Failure {
    fn from(cause: anyhow::Error) -> Self {
        Self { reason: TerminationReason::Error, cause }
    }
}

impl Runner {
    /// An error here ends the run.
    pub(super) async fn rollout(&self, job: Job) -> Result<Rollout> {
        let mut retries = 0;
        let (mut episode, failure) = loop {
            let uid = uuid::Uuid::new_v4().to_string();
            match self.attempt(&job, &uid, retries).await? {
                Ok(mut episode) => {
                    let failure = self.score(&mut episode, job.is_validation).await.err();
                    break (episode, failure);
                }
                Err(failure) if retries + 1 < self.config.workflow.retry_limit => {
                    tracing::debug!("retrying task {}: {:#}", job.task.id, failure.cause);
                    retries += 1;
                }
                Err(failure) => {
                    break (Episode { id: uid, task: Task::clone(&job.task), ..Episode::default() }, Some(failure));
                }
            }
        };
        if let Some(Failure { reason, cause }) = failure {
            score::clear(&mut episode);
            episode.termination_reason = Some(reason);
            episode.metadata.insert("error".into(), format!("{cause:#}").into());
        }
        let is_trained = !job.is_validation && episode.reward.is_some();
        let rows = episode.trajectories.iter().map(|it| if is_trained { rows::merge(&it.steps) } else { Vec::new() });
        let rows = rows.collect();
        drop_repeated_history(&mut episode);
        Ok(Rollout { row: job.row, episode, rows, retries })
    }

    async fn attempt(&self, job: &Job, uid: &str, retries: usize) -> Result<Result<Episode, Failure>> {
        let metadata = json!({"task_id": job.task.id, "step": job.step, "is_validation": job.is_validation});
        let session = self.gateway.create_session(uid, metadata, self.sampling_params(job, retries)).await?;
        let config = AgentConfig {
            base_url: session.base_url,
            api_key: session.api_key,
            model: self.config.model.name.clone(),
            session_uid: session.session_uid,
            is_validation: job.is_validation,
        };
        let mut visible = Task::clone(&job.task);
        hide(&mut visible.metadata, &self.config.data.hidden_fields);
        let outcome = self.within_deadline("the agent", self.flow.run(&visible, &config)).await;
        self.gateway.close_session(uid).await?;
        let traces = self.gateway.traces(uid).await?;

        let mut episode = match self.settle(outcome, &traces) {
            Ok(episode) => episode,
            Err(failure) => return Ok(Err(failure)),
        };
        (episode.id, episode.task) = (uid.to_owned(), Task::clone(&job.task));
        let calls = traces.into_iter().filter(|trace| trace.status == TraceStatus::Complete);
        let calls = calls.map(|trace| enrich::Call::from_trace(trace, !job.is_validation)).collect::<Result<_>>()?;
        Ok(enrich::enrich(&mut episode, calls).map(|()| episode).map_err(Failure::from))
    }

    fn sampling_params(&self, job: &Job, retries: usize) -> Value {
        let sampling = &self.config.sampling;
        let for_validation = |value: Option<f64>| value.filter(|_| job.is_validation);
        let mut params = json!({
            "temperature": for_validation(sampling.val_temperature).unwrap_or(sampling.temperature),
            "top_p": for_validation(sampling.val_top_p).unwrap_or(sampling.top_p),
            "max_tokens": self.config.data.max_response_length,
            "seed": derive_seed(job.seed, &[retries]) >> 1,
            // A null takes the agent's own value away.
            "top_k": null,
            "min_p": null,
            "frequency_penalty": null,
            "presence_penalty": null,
            "repetition_penalty": null,
            "logit_bias": null,
        });
        if !sampling.chat_template_kwargs.is_empty() {
            params["chat_template_kwargs"] = sampling.chat_template_kwargs.clone().into();
        }
        params
    }

    /// Decides from the agent's outcome and its last call whether the episode is one to score, and how it ended.
    fn settle(&self, outcome: Result<Episode, Failure>, traces: &[Trace]) -> Result<Episode, Failure> {
        let workflow = &self.config.workflow;
        let last = traces.iter().rfind(|trace| trace.status != TraceStatus::Aborted);
        let overflowed = last.and_then(Trace::error_code) == Some("context_length_exceeded");
        let ended = |reason| Episode { termination_reason: Some(reason), ..Episode::default() };
        let mut episode = match outcome {
            Ok(mut episode) if !workflow.trust_agent_rewards => {
                score::clear(&mut episode);
                // It would be choosing `timeout_reward` over the evaluator's.
                episode
                    .termination_reason
                    .take_if(|it| *it == TerminationReason::Timeout && workflow.timeout_reward.is_some());
                episode
            }
            Ok(episode) => episode,
            Err(Failure { reason: reason @ TerminationReason::Timeout, .. }) if workflow.timeout_reward.is_some() => {
                return Ok(ended(reason));
            }
            // Most agents die of this error. Filling the context is the policy's doing, so it is scored.
            Err(_) if overflowed => Episode::default(),
            Err(failure) => return Err(failure),
        };
        // An agent that swallowed the error would have its outage scored as a wrong answer.
        if let Some(error) = last.and_then(|trace| trace.metadata.get("error")).filter(|_| !overflowed) {
            return Err(anyhow!(
                "the agent's last model call failed: {}",
                error["message"].as_str().unwrap_or_default()
            )
            .into());
        }
        let reason = match last.and_then(|trace| trace.finish_reason.as_deref()) {
            _ if overflowed => TerminationReason::MaxPromptLengthExceeded,
            Some("length") => TerminationReason::MaxResponseLengthExceeded,
            _ => TerminationReason::EnvDone,
        };
        episode.termination_reason.get_or_insert(reason);
        Ok(episode)
    }

    /// Retries on the same episode: sampling a new one would favour the episodes that are easy to score.
    async fn score(&self, episode: &mut Episode, is_validation: bool) -> Result<(), Failure> {
        let timed_out = episode.termination_reason == Some(TerminationReason::Timeout);
        let output = match (self.config.workflow.timeout_reward.filter(|_| timed_out), &self.evaluator) {
            (Some(reward), _) => EvalOutput { is_correct: Some(false), ..reward.into() },
            (None, None) => score::from_agent(episode)?,
            (None, Some(evaluator)) => {
                let mut attempts = 1..self.config.workflow.retry_limit;
                loop {
                    match self.within_deadline("the evaluator", evaluator.evaluate(&episode.task, episode)).await {
                        Err(failure) if attempts.next().is_none() => return Err(failure.cause.into()),
                        Err(_) => {}
                        Ok(output) => break output,
                    }
                }
            }
        };
        let credit = self.config.algorithm.credit;
        score::apply(episode, output, credit)?;
        if credit == Credit::Precomputed && !is_validation {
            episode
                .trajectories
                .iter()
                .flat_map(|trajectory| &trajectory.steps)
                .try_for_each(score::check_advantage)?;
        }
        Ok(())
    }

    async fn within_deadline<T>(&self, who: &str, work: impl Future<Output = Result<T>>) -> Result<T, Failure> {
        let seconds = self.config.workflow.timeout_s;
        match tokio::time::timeout(Duration::from_secs_f64(seconds), AssertUnwindSafe(work).catch_unwind()).await {
            Ok(Ok(result)) => Ok(result.map_err(|error| error.context(format!("{who} failed")))?),
            Ok(Err(_)) => Err(anyhow!("{who} panicked").into()),
            Err(_) => Err(Failure {
                reason: TerminationReason::Timeout,
                cause: anyhow!("{who} did not finish in {seconds} s (`workflow.timeout_s`)"),
            }),
        }
    }
}

/// Each step repeats the whole conversation, which grows with its square. The traces keep it all.
fn drop_repeated_history(episode: &mut Episode) {
    for step in episode.trajectories.iter_mut().flat_map(|trajectory| &mut trajectory.steps) {
        step.prompt_ids = Vec::new();
        if !step.done {
            step.input = Value::Null;
        }
    }
}
