//! Sets a run up. It checks all that can be checked quickly before it loads the model.

mod check;
mod evaluation;
mod host;
mod learning;
mod open_files;
mod run;
mod saver;
mod stall;
mod stoppable;
mod summary;
mod supervised;
mod tasks;
mod validation;

use std::sync::{Arc, Once};

use anyhow::Result;
use futures::future::BoxFuture;
use rllm_gateway::{ChatTokenizer, GatewayClient, GatewayConfig};
use tokio::sync::{OnceCell, Semaphore};
use tokio_util::sync::CancellationToken;

pub use self::check::{Finding, Report, Severity};
pub use self::evaluation::Subject;
use self::host::Host;
use self::learning::LearningWatch;
use self::run::Run;
use self::saver::Saver;
pub use self::summary::Summary;
pub use self::validation::Validation;
use crate::backend::BackendProvider;
use crate::config::{Objective, TrainConfig};
use crate::disk::Disk;
use crate::flow::{AgentFlow, Evaluator, GroupEvaluator};
use crate::inference::{Folders, Inference, Setup};
use crate::progress::{Phase, Progress};
use crate::rollout::{Interrupted, RolloutTasks, Runner};
use crate::run_folder::{RunFolder, last_checkpoint};
use crate::sandboxes::RunSandboxes;
use crate::saved_model::Resolved;
use crate::teacher::Teacher;
use crate::trackers;

/// Trains an agent.
pub struct AgentTrainer {
    config: Arc<TrainConfig>,
    flow: Option<Arc<dyn AgentFlow>>,
    evaluator: Option<Arc<dyn Evaluator>>,
    group_evaluator: Option<Arc<dyn GroupEvaluator>>,
    progress: Arc<dyn Progress>,
    stop: CancellationToken,
    rollout_tasks: RolloutTasks,
    /// They are made when the first dataset is opened, if the run has any.
    sandboxes: OnceCell<Option<Arc<RunSandboxes>>>,
}

impl AgentTrainer {
    /// A trainer for `flow`. It needs an evaluator too, unless `workflow.trust_agent_rewards` is
    /// set.
    pub fn new(config: TrainConfig, flow: Arc<dyn AgentFlow>) -> Self {
        Self {
            flow: Some(flow),
            ..Self::for_outside_agents(config)
        }
    }

    /// A trainer for the sessions that get scored at `config.gateway`. With an evaluator, it scores
    /// closed ones itself.
    pub fn for_outside_agents(config: TrainConfig) -> Self {
        Self {
            config: Arc::new(config),
            flow: None,
            evaluator: None,
            group_evaluator: None,
            progress: Arc::new(()),
            stop: CancellationToken::new(),
            rollout_tasks: RolloutTasks::default(),
            sandboxes: OnceCell::new(),
        }
    }

    /// Scores episodes with `evaluator`.
    pub fn evaluator(self, evaluator: Arc<dyn Evaluator>) -> Self {
        Self {
            evaluator: Some(evaluator),
            ..self
        }
    }

    /// Scores each task's episodes together with `evaluator`.
    pub fn group_evaluator(self, evaluator: Arc<dyn GroupEvaluator>) -> Self {
        Self {
            group_evaluator: Some(evaluator),
            ..self
        }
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
    pub fn train(mut self, provider: &dyn BackendProvider) -> BoxFuture<'_, Result<Summary>> {
        leaving_no_program(async move {
            self.note_rewards();
            self.config.validate_for_training()?;
            trackers::check(&self.config).await?;
            let folder = RunFolder::claim(&self.config)?;
            let interrupted = Summary {
                output: folder.path.clone(),
                interrupted: true,
                ..Summary::default()
            };
            let stop = self.stop.clone();
            if self.config.objective == Objective::Sft {
                return match stop
                    .run_until_cancelled(self.prepare_supervised(provider, folder))
                    .await
                {
                    Some(run) => run?.train().await,
                    None => Ok(interrupted),
                };
            }
            match stop
                .run_until_cancelled(self.prepare(provider, folder))
                .await
            {
                Some(run) => run?.train().await,
                None => Ok(interrupted),
            }
        })
    }

    /// Without an agent, the sessions come scored.
    fn note_rewards(&mut self) {
        let has_rewards =
            self.has_evaluator() || self.config.workflow.trust_agent_rewards || self.flow.is_none();
        Arc::make_mut(&mut self.config).has_rewards = has_rewards;
    }

    async fn prepare(
        &mut self,
        provider: &dyn BackendProvider,
        mut folder: RunFolder,
    ) -> Result<Run> {
        let (checkpoint, saved) = last_checkpoint(&folder.path)?.unzip();
        let position = saved.unwrap_or_default();
        let source = self.source(&position).await?;
        let val = match &self.config.data.val {
            Some(source) => Some(self.validation_tasks(source).await?),
            None => None,
        };
        let resolved = Resolved::for_training(&self.config, &folder).await?;
        self.config = Arc::new(resolved.config.clone());
        let config = &self.config;
        provider.check(config).await?;
        let standalone = match &config.gateway {
            Some(url) => Some(host::connect(url, config).await?),
            None => None,
        };

        let total_steps = source.total_steps(position.step);
        self.progress.steps(position.step, total_steps);
        self.progress.phase(Phase::Loading, 0, 0);
        let tokenizer = resolved.tokenizer().await?;
        let teacher = Teacher::open(config, &tokenizer, provider).await?;
        let setup = Setup {
            config,
            provider,
            tokenizer: &tokenizer,
            checkpoint: checkpoint.as_deref(),
            folders: inference_folders(&folder),
            is_for_training: true,
        };
        let (backend, inference) = Inference::open(setup).await?;
        let resumed_step = checkpoint.is_some().then_some(position.step);
        resolved.begin_run(&mut folder, resumed_step)?;
        for dataset in source.dataset().into_iter().chain(&val) {
            dataset.log_summary();
        }

        let (host, runner) = self
            .open_host(standalone, tokenizer, &folder, &inference)
            .await?;
        folder.confirm_start();

        let folder = Arc::new(folder);
        let backend = Arc::from(backend);
        let runner = Arc::new(runner);
        let summary = Summary {
            output: folder.path.clone(),
            step: position.step,
            ..Summary::default()
        };
        Ok(Run {
            config: Arc::clone(config),
            saver: Saver::new(&folder, &backend, config, &runner.disk, position.step),
            folder,
            backend,
            teacher,
            inference,
            host,
            runner,
            source,
            val,
            position,
            summary,
            learning: LearningWatch::default(),
        })
    }

    /// Takes the standalone gateway if there is one, and otherwise starts a gateway for the run.
    async fn open_host(
        &self,
        standalone: Option<GatewayClient>,
        tokenizer: Arc<ChatTokenizer>,
        folder: &RunFolder,
        inference: &Inference,
    ) -> Result<(Host, Runner)> {
        let Some(client) = standalone else {
            let settings = GatewayConfig::default();
            let (gateway, client) = host::embed(&self.config, folder, settings).await?;
            let runner = self.runner(client, folder, inference);
            runner.disk.watch_gateway(gateway.refused_writes());
            return Ok((Host::Embedded { gateway, tokenizer }, runner));
        };
        let runner = self.runner(client.clone(), folder, inference);
        let host = Host::Standalone {
            client,
            run: folder.id.clone(),
            outages: Arc::clone(&runner.gateway_outages),
            policy: None,
        };
        Ok((host, runner))
    }

    fn runner(&self, gateway: GatewayClient, folder: &RunFolder, inference: &Inference) -> Runner {
        let sandboxes = self.sandboxes.get().cloned().flatten();
        if let Some(sandboxes) = &sandboxes {
            sandboxes.belong_to(&folder.id, &folder.path);
        }
        Runner {
            sandboxes,
            config: Arc::clone(&self.config),
            gateway,
            run: folder.id.clone(),
            gateway_outages: Arc::default(),
            tasks: self.rollout_tasks.clone(),
            server_outages: inference.outages(),
            updates: Default::default(),
            slots: Semaphore::new(self.config.workflow.n_parallel_tasks),
            flow: self.flow.clone(),
            evaluator: self.evaluator.clone(),
            group_evaluator: self.group_evaluator.clone(),
            progress: Arc::clone(&self.progress),
            stop: self.stop.clone(),
            disk: Arc::new(Disk::new(
                self.config.training.disk_timeout_s,
                self.stop.clone(),
            )),
            tolerates_untrainable: false,
            first_agent_error: Once::new(),
        }
    }
}

/// Waits for programs to clean up only after `work` is done, so that none holds up a save.
fn leaving_no_program<'a, T: Send>(work: impl Future<Output = T> + Send + 'a) -> BoxFuture<'a, T> {
    let work = Box::pin(work);
    Box::pin(async move {
        let outcome = work.await;
        rllm_common::process::wait_for_cleanup().await;
        outcome
    })
}

fn inference_folders(folder: &RunFolder) -> Folders {
    Folders {
        run: folder.id.clone(),
        weights: folder.inference().join("weights"),
        logs: folder.inference(),
    }
}

fn is_interruption(error: &anyhow::Error) -> bool {
    error.is::<Interrupted>()
}
