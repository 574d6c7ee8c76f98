//! The gateway that a run's policy is served through: one of its own, or a standalone one.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rllm_gateway::internal::{RegisteredPolicy, Registration, TokenizerFiles, wait_until_vacant};
use rllm_gateway::{
    ChatTokenizer, Gateway, GatewayClient, GatewayConfig, LogprobKind, Policy, Sampler,
};

use crate::config::TrainConfig;
use crate::rollout::sampling_params;
use crate::run_folder::RunFolder;

/// This is long enough for a gateway that was started in the same moment.
const PATIENCE_AT_START: Duration = Duration::from_secs(3);
/// A run's own gateway cannot go away, but it can be too busy for a moment.
const PATIENCE_WITH_OWN_GATEWAY: Duration = Duration::from_secs(60);
/// A run's own gateway takes at least this many calls at once for each parallel rollout.
const CALLS_PER_ROLLOUT: usize = 16;

/// The gateway that answers a run's calls.
pub(super) enum Host {
    Embedded {
        gateway: Gateway,
        tokenizer: Arc<ChatTokenizer>,
    },
    Standalone {
        client: GatewayClient,
        /// The run's id.
        run: String,
        /// Counts the times that the gateway has been lost.
        outages: Arc<AtomicU64>,
        /// It is `None` until the first weights are served.
        policy: Option<RegisteredPolicy>,
    },
}

impl Host {
    /// Answers later calls from `sampler`.
    pub async fn serve(&mut self, config: &TrainConfig, sampler: Arc<dyn Sampler>) -> Result<()> {
        match self {
            Self::Embedded { gateway, tokenizer } => {
                gateway.set_policy(policy(config, Arc::clone(tokenizer), sampler))
            }
            Self::Standalone {
                policy: Some(policy),
                ..
            } => policy.serve(Some(sampler)),
            Self::Standalone {
                client,
                run,
                outages,
                policy,
            } => {
                let registration = registration(config, run, &*sampler).await?;
                let registered =
                    RegisteredPolicy::start(client.clone(), &registration, Arc::clone(outages))
                        .await?;
                policy.insert(registered).serve(Some(sampler));
                tracing::info!(
                    "serving {} at {}",
                    config.model.name,
                    config.gateway.as_deref().unwrap_or_default()
                );
            }
        }
        Ok(())
    }

    /// Makes the calls of outside agents wait for the next [`Self::serve`].
    pub fn hold(&self) {
        if let Self::Standalone {
            policy: Some(policy),
            ..
        } = self
        {
            policy.serve(None);
        }
    }

    /// Does `work`, unless the gateway is lost for good first.
    pub async fn while_serving<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Self::Standalone {
            policy: Some(policy),
            ..
        } = self
        else {
            return work.await;
        };
        tokio::select! {
            outcome = work => outcome,
            error = policy.failure() => Err(error),
        }
    }

    /// Stops serving. A standalone gateway is left waiting for a run that has not finished, since
    /// that may be resumed.
    pub async fn close(self, has_finished: bool) {
        match self {
            Self::Embedded { gateway, .. } => gateway.shutdown().await,
            Self::Standalone { client, policy, .. } if has_finished => {
                // The policy would register again as soon as it is removed.
                drop(policy);
                if let Err(error) = client.waiting_up_to(Duration::ZERO).remove_policy().await {
                    tracing::warn!("the gateway will go on waiting for this trainer: {error:#}");
                }
            }
            Self::Standalone { .. } => {}
        }
    }
}

/// Starts a gateway on loopback, whose admin key only this process knows.
pub(super) async fn embed(
    config: &TrainConfig,
    folder: &RunFolder,
    mut settings: GatewayConfig,
) -> Result<(Gateway, GatewayClient)> {
    let admin_key = Some(rllm_common::keys::new_key());
    settings.port = 0;
    settings.db_path = Some(folder.database());
    settings.admin_key = admin_key.clone();
    // Many agents send a fixed key, or none.
    settings.secret_session_urls = true;
    settings.drain_timeout = 2.0;
    let calls = CALLS_PER_ROLLOUT * config.workflow.n_parallel_tasks;
    settings.max_calls_in_flight = settings.max_calls_in_flight.max(calls);

    let gateway = Gateway::start(settings).await?;
    let client = GatewayClient::new(&gateway.url(), admin_key)?;
    Ok((gateway, client.waiting_up_to(PATIENCE_WITH_OWN_GATEWAY)))
}

/// Returns a client for the standalone gateway, once it has answered and taken the key.
pub(super) async fn connect(url: &str, config: &TrainConfig) -> Result<GatewayClient> {
    let admin_key = std::env::var("RLLM_GATEWAY_ADMIN_KEY")
        .ok()
        .filter(|key| !key.is_empty());
    let client = GatewayClient::new(url, admin_key)?.waiting_up_to(PATIENCE_AT_START);
    let has_policy = client.has_policy().await.context(
        "--gateway needs a running `rllm-gateway serve`, \
         and its admin key, if any, in RLLM_GATEWAY_ADMIN_KEY",
    )?;
    ensure!(
        config.resume || !has_policy,
        "another trainer is using the gateway at {url}, which serves one at a time"
    );
    if has_policy {
        wait_until_vacant(&client)
            .await
            .with_context(|| format!("cannot resume at {url}"))?;
    }
    Ok(client.waiting_up_to(Duration::from_secs_f64(config.workflow.gateway_timeout_s)))
}

/// Makes the policy that answers calls at a gateway of the run's own.
pub(super) fn policy(
    config: &TrainConfig,
    tokenizer: Arc<ChatTokenizer>,
    sampler: Arc<dyn Sampler>,
) -> Policy {
    let mut policy = Policy::new(&config.model.name, tokenizer, sampler);
    policy.max_prompt_length = config.data.max_prompt_length;
    policy.token_continuation = config.sampling.token_continuation;
    policy.keep_thinking = config.sampling.keep_thinking;
    policy
}

/// Describes the run's policy to a standalone gateway.
async fn registration(
    config: &TrainConfig,
    run: &str,
    sampler: &dyn Sampler,
) -> Result<Registration> {
    let model = &config.model;
    Ok(Registration {
        run: run.into(),
        model: model.name.clone(),
        tokenizer: TokenizerFiles::load_adapted(&model.name, model.start.as_deref()).await?,
        context_length: sampler.context_length(),
        takes_grammars: sampler.takes_grammars(),
        grammars_are_replayed: sampler.grammars_are_replayed(),
        // Gateways of the first release refuse the field, so only a run that needs it sends it.
        logprob_kind: match sampler.logprob_kind() {
            kind @ (LogprobKind::Raw | LogprobKind::Processed) => Some(kind),
            _ => None,
        },
        max_prompt_length: config.data.max_prompt_length,
        token_continuation: config.sampling.token_continuation,
        keep_thinking: config.sampling.keep_thinking,
        sampling_params: serde_json::from_value(sampling_params(config, false, None))?,
    })
}
