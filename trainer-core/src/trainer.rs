//! Sets a run up: checks all that can be checked quickly, then loads the model and starts the gateway.

mod batches;
mod evaluation;
mod run;
mod validation;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rllm_gateway::{ChatTokenizer, Gateway, GatewayClient, GatewayConfig, Policy, Sampler};
use tokio_util::sync::CancellationToken;

use self::batches::Batches;
pub use self::evaluation::Subject;
use self::run::Run;
pub use self::validation::Validation;
use crate::backend::BackendProvider;
use crate::config::TrainConfig;
use crate::dataset::Dataset;
use crate::flow::{AgentFlow, Evaluator};
use crate::progress::{Phase, Progress};
use crate::rollout::{Interrupted, Runner};
use crate::run_folder::{Position, RunFolder, last_checkpoint};

/// Trains an agent.
pub struct AgentTrainer {
    config: Arc<TrainConfig>,
    flow: Arc<dyn AgentFlow>,
    evaluator: Option<Arc<dyn Evaluator>>,
    progress: Arc<dyn Progress>,
    stop: CancellationToken,
}

/// How a run ended.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The run's folder.
    pub output: PathBuf,
    /// The last step that was finished.
    pub step: usize,
    /// The checkpoint of that step.
    pub checkpoint: Option<PathBuf>,
    /// Whether it was stopped before its last step.
    pub interrupted: bool,
    /// The validation before the first step, if this call made one.
    pub first_validation: Option<Validation>,
    /// The latest validation after a step.
    pub last_validation: Option<Validation>,
}

impl AgentTrainer {
    /// A trainer for `flow`. It needs an evaluator too, unless `workflow.trust_agent_rewards` is set.
    pub fn new(config: TrainConfig, flow: Arc<dyn AgentFlow>) -> Self {
        Self { config: Arc::new(config), flow, evaluator: None, progress: Arc::new(()), stop: CancellationToken::new() }
    }

    /// Scores episodes with `evaluator`.
    pub fn evaluator(self, evaluator: Arc<dyn Evaluator>) -> Self {
        Self { evaluator: Some(evaluator), ..self }
    }

    /// Reports to `progress`.
    pub fn progress(self, progress: Arc<dyn Progress>) -> Self {
        Self { progress, ..self }
    }

    /// Once `stop` is cancelled, the run ends its agents, saves its last finished step and returns.
    pub fn stop_on(self, stop: CancellationToken) -> Self {
        Self { stop, ..self }
    }

    /// Runs to the last step, on a backend from `provider`.
    pub async fn train(self, provider: &dyn BackendProvider) -> Result<Summary> {
        self.config.validate_for_training()?;
        let folder = RunFolder::claim(&self.config)?;
        let output = folder.path.clone();
        match self.stop.run_until_cancelled(self.prepare(provider, folder)).await {
            Some(run) => run?.train().await,
            None => Ok(Summary { output, interrupted: true, ..Summary::default() }),
        }
    }

    async fn prepare(&self, provider: &dyn BackendProvider, mut folder: RunFolder) -> Result<Run> {
        let config = &self.config;
        let train = config.data.train.as_ref().context("no tasks are set: give --train-dataset, or `data.train`")?;
        let train = self.dataset(train).await?;
        let val = match &config.data.val {
            Some(source) => Some(self.dataset(source).await?),
            None => None,
        };
        folder.check_same_model(config)?;
        provider.check(config).await?;
        let (checkpoint, position) = last_checkpoint(&folder.path)?.unzip();
        let Position { step, tasks_drawn } = position.unwrap_or_default();
        let batches = Batches::new(train, config, tasks_drawn);

        self.progress.steps(step, batches.total_steps(step));
        self.progress.phase(Phase::Loading, 0, 0);
        let tokenizer = Arc::new(ChatTokenizer::load(&config.model.name).await?);
        let backend = provider.open(config, checkpoint.as_deref()).await?;
        folder.start(config, position.map(|position| position.step))?;
        let (gateway, runner) = self.start_gateway(&folder, GatewayConfig::default()).await?;
        let position = position.unwrap_or_default();
        let summary = Summary { output: folder.path.clone(), step: position.step, checkpoint, ..Summary::default() };
        Ok(Run {
            config: Arc::clone(config),
            folder,
            backend,
            gateway,
            tokenizer,
            runner,
            batches,
            val,
            position,
            summary,
        })
    }

    async fn dataset(&self, source: &str) -> Result<Dataset> {
        ensure!(
            self.evaluator.is_some() || self.config.workflow.trust_agent_rewards,
            "no evaluator is set: give --evaluator, or `evaluator`"
        );
        Dataset::open(source, &self.config.data, self.evaluator.clone()).await
    }

    /// A gateway on loopback, whose admin key only this process knows.
    async fn start_gateway(&self, folder: &RunFolder, mut settings: GatewayConfig) -> Result<(Gateway, Arc<Runner>)> {
        let admin_key = Some(rllm_gateway::internal::new_key());
        settings.port = 0;
        settings.db_path = Some(folder.database());
        settings.admin_key = admin_key.clone();
        // Many agents send a fixed key, or none.
        settings.secret_session_urls = true;
        settings.drain_timeout = 2.0;
        settings.max_calls_in_flight = settings.max_calls_in_flight.max(16 * self.config.workflow.n_parallel_tasks);
        let gateway = Gateway::start(settings).await?;
        let runner = Runner {
            config: Arc::clone(&self.config),
            gateway: GatewayClient::new(&gateway.url(), admin_key)?,
            flow: Arc::clone(&self.flow),
            evaluator: self.evaluator.clone(),
            progress: Arc::clone(&self.progress),
            stop: self.stop.clone(),
        };
        Ok((gateway, Arc::new(runner)))
    }
}

fn policy(config: &TrainConfig, tokenizer: Arc<ChatTokenizer>, sampler: Arc<dyn Sampler>) -> Policy {
    let mut policy = Policy::new(&config.model.name, tokenizer, sampler);
    policy.max_prompt_length = config.data.max_prompt_length;
    policy.token_continuation = config.sampling.token_continuation;
    policy.keep_thinking = config.sampling.keep_thinking;
    policy
}

fn is_interruption(error: &anyhow::Error) -> bool {
    error.is::<Interrupted>()
}
