//! What an attempt at a rollout holds from before its agent starts until after its evaluator ends.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rllm_gateway::GatewayClient;
use serde_json::json;

use super::{Calls, Failure, Job, Runner, derive_seed, sampling_params};
use crate::episode::Task;
use crate::flow::{AgentConfig, room};

/// A run that is ending waits no longer than this for a gateway that does not answer.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// An attempt's session at the gateway, and its sandbox. Whoever sets it up must await [`Self::tear_down`].
pub(super) struct Environment<'a> {
    gateway: &'a GatewayClient,
    /// How the agent reaches its model.
    pub agent_config: AgentConfig,
    is_session_open: bool,
    /// The time that the task itself gives its agent.
    pub time_limit: Option<Duration>,
}

impl<'a> Environment<'a> {
    /// Opens the session `id`. Each retry samples with a seed of its own.
    pub async fn set_up(runner: &'a Runner, job: &Job, id: &str, retries: usize) -> Result<Self> {
        let metadata = json!({
            "task_id": job.task.id,
            "step": job.step,
            "is_validation": job.is_validation,
            "run": runner.run,
            "max_calls": runner.config.workflow.max_calls,
        });
        // The shift makes it fit the signed integer that APIs take.
        let seed = derive_seed(job.seed, &[retries]) >> 1;
        let params = sampling_params(&runner.config, job.is_validation, Some(seed));
        let session = runner.gateway.create_session(id, metadata, params).await?;
        Ok(Self {
            gateway: &runner.gateway,
            agent_config: AgentConfig {
                base_url: session.base_url,
                api_key: session.api_key,
                model: runner.config.model.name.clone(),
                session_uid: session.session_uid,
                is_validation: job.is_validation,
                workdir: None,
                sandbox: None,
            },
            is_session_open: true,
            time_limit: None,
        })
    }

    /// Makes the task's sandbox, and fills it. The teardown removes it, even if this is cut short.
    pub async fn open_sandbox(&mut self, runner: &Runner, task: &Task) -> Result<(), Failure> {
        let Some(sandboxes) = &runner.sandboxes else {
            return Ok(());
        };
        let launched = sandboxes
            .launch(task)
            .await
            .context("cannot make the sandbox")?;
        let sandbox = Arc::clone(&launched.sandbox);
        self.time_limit = launched.time_limit;
        self.agent_config.workdir = Some(sandbox.folder());
        self.agent_config.sandbox = Some(sandbox);
        let filling = sandboxes.fill(&launched, &self.agent_config);
        runner
            .within_deadline("the sandbox's set-up", filling)
            .await
    }

    /// Ends all that the agent has left running in its sandbox.
    pub async fn end_processes(&self) -> Result<()> {
        match &self.agent_config.sandbox {
            Some(sandbox) => sandbox.end_processes().await,
            None => Ok(()),
        }
    }

    /// Returns the agent's calls. It closes the session first, so that no call can follow them.
    pub async fn final_calls(&mut self) -> Result<Calls> {
        let id = &self.agent_config.session_uid;
        self.gateway.close_session(id).await?;
        self.is_session_open = false;
        Calls::pull(self.gateway, id).await
    }

    /// Gives back the episode's room, removes the sandbox, and closes the session if the attempt was
    /// cut short. The rollout's folder is moved to `keep_at`, if that is given.
    pub async fn tear_down(self, keep_at: Option<&Path>) {
        room::release();
        if let Some(sandbox) = &self.agent_config.sandbox
            && let Err(error) = sandbox.close(keep_at).await
        {
            tracing::warn!(
                "cannot clear away {}: {error:#}",
                sandbox.folder().display()
            );
        }
        if !self.is_session_open {
            return;
        }
        let id = &self.agent_config.session_uid;
        let gateway = self.gateway.clone().waiting_up_to(Duration::ZERO);
        let closed = tokio::time::timeout(TEARDOWN_TIMEOUT, gateway.close_session(id)).await;
        if let Err(error) = closed.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            tracing::debug!("session {id} is left open: {error:#}");
        }
    }
}
