//! A model on a Tinker server as a [`Backend`].

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use reqwest::Method;
use rllm_gateway::Sampler;
use rllm_trainer_core::config::ServerKind;
use rllm_trainer_core::internal::RemoteCheckpoint;
use rllm_trainer_core::{Adam, Backend, Batch, Logprobs, Loss, Row, Target, TrainConfig, Weights};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::data;
use super::data::LossSpec;
use super::model::Model;
use super::sampler::RemoteSampler;
use super::served::Served;
use super::server::Server;
use super::skyrl::Engine;
use super::transport::Resend;
use crate::wire::{self, Pass, Scores};

const BASE_SCORES_IN_FLIGHT: usize = 256;
/// No gradient reaches this norm.
const NEVER_CLIPS: f64 = 1e9;

pub(super) struct RemoteBackend {
    model: Arc<Model>,
    /// The settings that are saved with each checkpoint, with the server's URL filled in.
    config: TrainConfig,
    served: Arc<Served>,
    /// The base model's sampler, which is opened at its first use.
    base: OnceCell<RemoteSampler>,
    skyrl_engine: Option<Engine>,
    /// Whether a backward pass has run since the last optimizer step.
    has_gradient: AtomicBool,
}

impl RemoteBackend {
    pub async fn new(model: Model, config: &TrainConfig) -> Result<Self> {
        let mut saved_config = config.clone();
        saved_config.remote.base_url = Some(model.session.server.url.clone());
        let model = Arc::new(model);
        let mut backend = Self {
            served: Arc::new(Served::new(Arc::clone(&model))),
            model,
            config: saved_config,
            base: OnceCell::new(),
            skyrl_engine: None,
            has_gradient: AtomicBool::new(false),
        };
        if let Err(error) = backend.probe(config).await {
            backend.close().await;
            return Err(error);
        }
        Ok(backend)
    }

    /// A tiny batch shows what the server can do before any rollout is spent on it.
    async fn probe(&mut self, config: &TrainConfig) -> Result<()> {
        let row = Row::new(vec![1; 4], vec![Target::new(3, -1.0, 1.0)]);
        let batch = Batch::new(vec![row], 1.0);
        if config.remote.server == ServerKind::Skyrl {
            let forward = self.pass(&batch, None).await?;
            let engine = Engine::detect(&self.model, &forward).await?;
            engine.check(config)?;
            self.skyrl_engine = Some(engine);
        }
        if config.remote.server == ServerKind::Verl && config.training.max_grad_norm.is_none() {
            tracing::info!("verl clips gradients by its own settings, to 1 by default");
        }
        if config.algorithm.kl_beta > 0.0 {
            self.base_logprobs(&batch).await?;
        }
        Ok(())
    }

    fn server(&self) -> &Server {
        &self.model.session.server
    }

    fn averages_loss(&self) -> bool {
        self.skyrl_engine == Some(Engine::Jax)
    }

    /// Runs the rows that have targets forward and, if there is a `loss`, backward.
    async fn pass(&self, batch: &Batch, loss: Option<Loss>) -> Result<Vec<Scores>> {
        let server = self.server();
        let rows: Vec<&Row> = batch
            .rows
            .iter()
            .filter(|row| !row.targets.is_empty())
            .collect();
        // Scaling the advantages up turns a server's average back into a sum.
        let scale = |length: usize| {
            if self.averages_loss() {
                (length * rows.len()) as f32
            } else {
                1.0
            }
        };
        let mut data = Vec::with_capacity(rows.len());
        for row in &rows {
            let mut datum = data::datum(row, scale)?;
            if server.rules.kind == ServerKind::Verl {
                data::mark_reply(&mut datum);
            }
            data.push(datum);
        }

        // The protocol wants a loss even for a forward pass.
        let LossSpec { name, mut config } = match loss {
            // This engine divides a row's cross-entropy by the sum of its weights, which undoes
            // any scale.
            Some(Loss::CrossEntropy) if self.averages_loss() => data::cross_entropy_as_cispo(),
            Some(loss) => data::loss(loss, server.rules.kind)?,
            None => data::loss(Loss::ImportanceSampling, ServerKind::Tinker)?,
        };
        if name == data::CROSS_ENTROPY {
            data.iter_mut().for_each(data::advantages_as_weights);
        }
        if batch.temperature != 1.0 {
            ensure!(
                server.has_extensions,
                "this server scores tokens only at temperature 1"
            );
            config.insert("temperature".into(), batch.temperature);
        }

        let pass = Pass {
            data,
            loss: name.into(),
            config,
            forward_only: loss.is_none(),
        };
        self.served.displacing(self.model.pass(pass)).await
    }

    async fn base_logprobs(&self, batch: &Batch) -> Result<Logprobs> {
        let open = || RemoteSampler::of_base_model(Arc::clone(&self.model.session));
        let base = self.base.get_or_try_init(open).await?;
        let mut requests = Vec::new();
        for row in &batch.rows {
            requests.push(base.score(row, batch.temperature));
        }
        let scoring = futures::stream::iter(requests)
            .buffered(BASE_SCORES_IN_FLIGHT)
            .try_collect();
        // verl scores with its sampler until the first update, and then with its reference policy.
        let scored = self.served.using_or_displacing(scoring).await;
        scored.context(match self.server().rules.kind {
            ServerKind::Verl => "`algorithm.kl_beta` needs verl's `actor_rollout_ref.ref.enable`",
            _ => "`algorithm.kl_beta` needs the server to score with the base model",
        })
    }

    /// Returns the protocol's `grad_clip_norm`, in which 0 turns clipping off.
    fn clip_norm(&self, adam: Adam) -> f64 {
        match adam.max_grad_norm {
            Some(norm) => norm,
            // At 0, FSDP would not measure the gradient, and so would apply one that is not finite.
            None if self.skyrl_engine == Some(Engine::Gpu) => NEVER_CLIPS,
            None => 0.0,
        }
    }

    /// Reads the gradient's norm from an optimizer step's result. NaN stands for a skipped step.
    fn grad_norm(&self, result: &Value) -> Result<Option<f64>> {
        // Each server has its own name for the norm.
        let norm = wire::json::metrics(result)
            .into_iter()
            .find(|(name, _)| name.contains("grad_norm"))
            .map(|(_, norm)| norm);

        // Our own server and verl leave the norm out when they skip a step.
        let server = self.server();
        if server.has_extensions || server.rules.kind == ServerKind::Verl {
            return Ok(Some(norm.unwrap_or(f64::NAN)));
        }
        ensure!(
            norm.is_none_or(f64::is_finite),
            "the server's gradient was not finite, and it may have applied it"
        );
        Ok(norm)
    }
}

/// Whether `logprobs` are exactly those that were sent with the batch.
fn is_echo(batch: &Batch, logprobs: &Logprobs) -> bool {
    let targets = batch.rows.iter().flat_map(|row| &row.targets);
    let sent = targets.map(|target| target.logprob);
    sent.eq(logprobs.iter().flatten().copied())
}

#[async_trait]
impl Backend for RemoteBackend {
    async fn forward(&self, batch: Arc<Batch>, weights: Weights) -> Result<Logprobs> {
        match weights {
            Weights::Base => self.base_logprobs(&batch).await,
            _ => data::logprobs(&batch.rows, &self.pass(&batch, None).await?),
        }
    }

    async fn forward_backward(&self, batch: Arc<Batch>, loss: Loss) -> Result<Logprobs> {
        self.model.session.check_sampling()?;
        let adds_to_a_gradient = self.has_gradient.swap(true, Ordering::Relaxed);
        if self.averages_loss() && adds_to_a_gradient {
            bail!("SkyRL's JAX engine cannot add up the gradients of two calls");
        }

        // A sample before the optimizer step would cost a publish of the old weights.
        if self.server().rules.discards_samplers_weights {
            self.served.hold().await;
        }
        let results = self.pass(&batch, Some(loss)).await?;
        let reports_a_sum = results
            .iter()
            .any(|scores| scores.metrics.contains_key("total_loss:sum"));
        if self.averages_loss() && reports_a_sum {
            bail!(
                "this SkyRL engine was taken for the JAX one, but reports losses as the others do"
            );
        }

        let mut logprobs = data::logprobs(&batch.rows, &results)?;
        // Where verl's workers return no logprobs it sends ours back, which would hide any gap.
        if self.server().rules.kind == ServerKind::Verl && is_echo(&batch, &logprobs) {
            logprobs = self.forward(batch, Weights::Current).await?;
        }
        // Our own server skips a gradient that is not finite. Others would apply it.
        if !self.server().has_extensions {
            ensure!(
                logprobs.iter().flatten().all(|logprob| logprob.is_finite()),
                "the server returned logprobs that are not finite"
            );
        }
        Ok(logprobs)
    }

    async fn optim_step(&self, adam: Adam) -> Result<Option<f64>> {
        let server = self.server();
        self.served.hold().await;
        self.has_gradient.store(false, Ordering::Relaxed);

        let request = json!({"adam_params": {
            "learning_rate": adam.lr,
            "beta1": adam.beta1,
            "beta2": adam.beta2,
            "eps": adam.eps,
            "weight_decay": adam.weight_decay,
            "grad_clip_norm": self.clip_norm(adam),
        }});
        let resend = server.rules.resend_updates;
        let result = self.model.call("optim_step", request, resend).await?;
        self.grad_norm(&result)
    }

    async fn publish(&self, version: i64) -> Result<Arc<dyn Sampler>> {
        self.served.publish(version).await?;
        let served = Arc::clone(&self.served);
        Ok(Arc::new(RemoteSampler::of_model(&self.model, served)))
    }

    async fn save(&self, folder: &Path) -> Result<()> {
        let saving = self.model.save("save_weights");
        let path = self.served.displacing(saving).await?;
        RemoteCheckpoint::write(folder, path, &self.config)
    }

    async fn discard(&self, folder: &Path) -> Result<()> {
        let path = RemoteCheckpoint::read(folder)?.path;
        let (model, name) = path
            .strip_prefix("tinker://")
            .and_then(|rest| rest.split_once('/'))
            .context("its path is unknown")?;

        let api = &self.server().api;
        let route = format!("training_runs/{model}/checkpoints/{name}");
        let request = api.request(Method::DELETE, &route);
        api.send(&request, Resend::Always, &[404]).await?;
        Ok(())
    }

    fn is_pipelined(&self) -> bool {
        self.server().rules.keeps_order
    }

    async fn close(&self) {
        let is_shared = self.server().rules.kind == ServerKind::Verl;
        if is_shared && self.has_gradient.load(Ordering::Relaxed) {
            tracing::warn!(
                "verl keeps the gradient of the step that did not finish. Resuming from a \
                 checkpoint clears it; without one, restart the server"
            );
        }
        self.model.close().await;
        self.served.close();
    }
}
