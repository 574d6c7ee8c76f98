//! Runs the agent and its evaluator on the validation tasks, and trains nothing.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::future::BoxFuture;
use rllm_gateway::{GatewayConfig, Policy, Sampler, WorkerConfig};

use super::validation::{Validation, ValidationEpisodes};
use super::{AgentTrainer, Summary, host, inference_folders, is_interruption, validation};
use crate::backend::BackendProvider;
use crate::config::TrainConfig;
use crate::dataset::Dataset;
use crate::disk::Disk;
use crate::inference::{Inference, Setup};
use crate::metrics::Metrics;
use crate::progress::Phase;
use crate::rollout::{Interrupted, check_not_all_failed, count_outcomes};
use crate::run_folder::RunFolder;
use crate::saved_model::Resolved;
use crate::trackers::{self, Trackers};

/// The model that the agent talks to in an evaluation or a check.
#[non_exhaustive]
pub enum Subject<'a> {
    /// `model.name` on a backend. It may also be a checkpoint, a run's folder or a PEFT adapter.
    Backend(&'a dyn BackendProvider),
    /// Any OpenAI-compatible endpoint.
    Endpoint {
        /// The endpoint's URL, such as `https://api.openai.com/v1`.
        base_url: String,
        /// The endpoint's key, which agents never see.
        api_key: Option<String>,
    },
}

/// What answers the agent's calls in an evaluation.
struct Served {
    settings: GatewayConfig,
    /// It is `None` where an endpoint answers.
    policy: Option<Policy>,
    inference: Inference,
}

impl AgentTrainer {
    /// Scores `sampling.val_samples` rollouts of each task in `data.val`. The result is the
    /// `last_validation`.
    pub fn evaluate(mut self, subject: Subject<'_>) -> BoxFuture<'_, Result<Summary>> {
        super::leaving_no_program(async move {
            // The settings may be a training run's, and an evaluation distils nothing.
            Arc::make_mut(&mut self.config).teacher = Default::default();
            trackers::check(&self.config).await?;
            self.check_evaluation_settings()?;
            let mut folder = RunFolder::claim(&self.config)?;
            let mut summary = Summary {
                output: folder.path.clone(),
                ..Summary::default()
            };
            match self.run_evaluation(subject, &mut folder).await {
                Ok(validation) => summary.last_validation = Some(validation),
                Err(error) if is_interruption(&error) => summary.interrupted = true,
                Err(error) => return Err(error),
            }
            Ok(summary)
        })
    }

    fn check_evaluation_settings(&self) -> Result<()> {
        self.config.validate()?;
        ensure!(
            self.flow.is_some(),
            "no agent is set: give --agent, or `agent`"
        );
        ensure!(!self.config.resume, "an evaluation cannot be resumed");
        ensure!(
            self.config.gateway.is_none(),
            "an evaluation has a gateway of its own; to evaluate at a URL, give --base-url"
        );
        Ok(())
    }

    async fn run_evaluation(
        &self,
        subject: Subject<'_>,
        folder: &mut RunFolder,
    ) -> Result<Validation> {
        let preparing = self.prepare_evaluation(subject, folder);
        let prepared = self
            .stop
            .run_until_cancelled(preparing)
            .await
            .ok_or(Interrupted)?;
        let (tasks, served) = prepared?;
        folder.begin_start(&[], &self.config, None)?;
        tasks.log_summary();
        let pass = self.roll_out_evaluation(&tasks, served, folder).await?;

        let validation = pass.measure();
        let episodes = pass.all();
        let mut metrics = Metrics::for_step(0);
        metrics.add_episodes(&episodes);
        count_outcomes(pass.rollouts.iter(), "episodes", &mut metrics);
        metrics.extend(&validation.metrics);
        let disk = Disk::new(self.config.training.disk_timeout_s, self.stop.clone());
        disk.write(|| folder.log_episodes("step-0", &episodes))
            .await?;
        disk.write(|| folder.log_metrics(&metrics)).await?;
        let outcome = check_not_all_failed(pass.rollouts.iter(), &self.config.workflow);
        Trackers::start(&self.config, folder).finish(&outcome).await;
        outcome.map(|()| validation)
    }

    async fn prepare_evaluation(
        &self,
        subject: Subject<'_>,
        folder: &RunFolder,
    ) -> Result<(Dataset, Served)> {
        let source = self.config.data.val.as_deref();
        let source = source.context("no tasks are set: give --val-dataset, or `data.val`")?;
        let tasks = self.validation_tasks(source).await?;
        let served = match subject {
            Subject::Endpoint { base_url, api_key } => self.serve_endpoint(base_url, api_key)?,
            Subject::Backend(provider) => self.serve_backend(provider, folder).await?,
        };
        Ok((tasks, served))
    }

    /// Starts a gateway, runs the agent through it, and stops whatever was serving.
    async fn roll_out_evaluation(
        &self,
        tasks: &Dataset,
        served: Served,
        folder: &mut RunFolder,
    ) -> Result<ValidationEpisodes> {
        let (gateway, client) = host::embed(&self.config, folder, served.settings).await?;
        folder.confirm_start();
        let runner = self.runner(client, folder, &served.inference);
        runner.disk.watch_gateway(gateway.refused_writes());
        let runner = Arc::new(runner);
        if let Some(policy) = served.policy {
            gateway.set_policy(policy);
        }

        let rolling_out = validation::roll_out(&runner, tasks, 0);
        let episodes = served.inference.while_serving(rolling_out).await;

        self.rollout_tasks.wait_for_teardown().await;
        gateway.shutdown().await;
        served.inference.close().await;
        episodes
    }

    fn serve_endpoint(&self, base_url: String, api_key: Option<String>) -> Result<Served> {
        let config = &self.config;
        ensure!(
            config.data.max_prompt_length.is_none(),
            "`data.max_prompt_length` cannot be enforced at a URL"
        );
        ensure!(
            !config.inference.is_used(),
            "give either --base-url or --inference"
        );

        let mut worker = WorkerConfig::new(base_url);
        worker.api_key = api_key;
        let mut settings = GatewayConfig::default();
        settings.workers = vec![worker];
        if !config.model.name.is_empty() {
            settings.model = Some(config.model.name.clone());
        }
        settings.add_logprobs = false;
        settings.add_return_token_ids = false;
        Ok(Served {
            settings,
            policy: None,
            inference: Inference::default(),
        })
    }

    async fn serve_backend(
        &self,
        provider: &dyn BackendProvider,
        folder: &RunFolder,
    ) -> Result<Served> {
        let mut config = TrainConfig::clone(&self.config);
        ensure!(
            !config.model.name.is_empty(),
            "no model is set: give --model or --base-url"
        );
        // The smallest adapter changes nothing. A checkpoint brings a rank of its own.
        config.model.lora_rank = Some(1);
        let resolved = Resolved::new(&config).await?;

        self.progress.phase(Phase::Loading, 0, 0);
        let tokenizer = resolved.tokenizer().await?;
        let setup = Setup {
            config: &resolved.config,
            provider,
            tokenizer: &tokenizer,
            checkpoint: None,
            folders: inference_folders(folder),
            is_for_training: false,
        };
        let (sampler, inference) = open_sampler(setup).await?;
        Ok(Served {
            settings: GatewayConfig::default(),
            policy: Some(host::policy(&self.config, tokenizer, sampler)),
            inference,
        })
    }
}

async fn open_sampler(setup: Setup<'_>) -> Result<(Arc<dyn Sampler>, Inference)> {
    if !setup.config.inference.is_used() {
        let start = setup.config.model.start.as_deref();
        let sampler = setup.provider.open_sampler(setup.config, start).await?;
        return Ok((sampler, Inference::default()));
    }
    // The backend is needed only to write the adapter, and to check the servers against.
    setup.provider.check(setup.config).await?;
    let (backend, inference) = Inference::open(setup).await?;
    let sampler = inference.publish(&*backend, 0).await?;
    backend.close().await;
    Ok((sampler, inference))
}
