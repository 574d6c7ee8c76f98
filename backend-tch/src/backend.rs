//! The engine as a [`Backend`], a [`Sampler`], and a host of several adapters.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use futures::StreamExt;
use futures::stream::BoxStream;
use rllm_gateway::internal::TokenizerFiles;
use rllm_gateway::{SampleRequest, SampledToken, Sampler};
use rllm_trainer_core::config::ModelConfig;
use rllm_trainer_core::internal::{Adapter, AdapterHost, Lora, Snapshot, Start};
use rllm_trainer_core::{Adam, Backend, Batch, Logprobs, Loss, Weights, async_trait};

use crate::engine::handle::{EngineHandle, WeightsHandle};
use crate::engine::{Engine, EngineCommand, SampleCommand, WeightsSpec};

/// Weights that are being trained.
pub(crate) struct LocalBackend {
    weights: WeightsHandle,
    /// The weights that the run started from, which a KL penalty compares with.
    start: WeightsHandle,
}

impl LocalBackend {
    pub async fn open(engine: &Arc<EngineHandle>, spec: WeightsSpec) -> Result<Self> {
        let weights = engine
            .make_weights(move |engine, id| engine.load_for_training(id, &spec))
            .await?;
        Ok(Self {
            weights,
            start: engine.base_weights(),
        })
    }

    /// Takes the adapter that was given with the model as the weights that the run started from.
    pub async fn start_at_given_adapter(&mut self) -> Result<()> {
        let engine = &self.weights.engine;
        self.start = engine.make_weights(Engine::load_given_adapter).await?;
        Ok(())
    }

    /// Gives an adapter random weights and no gradient, for the self-test.
    pub async fn randomize(&self, seed: u64) -> Result<()> {
        self.weights
            .run(move |engine, id| engine.randomize(id, seed))
            .await
    }

    /// Copies the whole gradient to the host, for the self-test.
    pub async fn gradient(&self) -> Result<Vec<f32>> {
        self.weights.run(|engine, id| engine.gradient(id)).await
    }

    async fn take_snapshot(&self, version: Option<i64>) -> Result<Arc<LocalSnapshot>> {
        let trained = self.weights.id;
        let engine = &self.weights.engine;
        let weights = engine
            .make_weights(move |engine, id| engine.snapshot(trained, id))
            .await?;
        Ok(Arc::new(LocalSnapshot { weights, version }))
    }
}

#[async_trait]
impl Backend for LocalBackend {
    async fn forward(&self, batch: Arc<Batch>, weights: Weights) -> Result<Logprobs> {
        match weights {
            Weights::Base => self.start.score(batch, None).await,
            Weights::Unadapted => self.weights.engine.base_weights().score(batch, None).await,
            _ => self.weights.score(batch, None).await,
        }
    }

    async fn forward_backward(&self, batch: Arc<Batch>, loss: Loss) -> Result<Logprobs> {
        self.weights.score(batch, Some(loss)).await
    }

    async fn optim_step(&self, adam: Adam) -> Result<Option<f64>> {
        let norm = self
            .weights
            .run(move |engine, id| engine.optim_step(id, adam))
            .await?;
        Ok(Some(norm))
    }

    async fn publish(&self, version: i64) -> Result<Arc<dyn Sampler>> {
        Ok(self.take_snapshot(Some(version)).await?)
    }

    async fn save(&self, folder: &Path) -> Result<()> {
        self.weights.save(folder).await
    }

    fn can_abandon_backward(&self) -> bool {
        true
    }

    async fn write_weights(&self, folder: &Path) -> Result<()> {
        let snapshot = self.take_snapshot(None).await?;
        let folder = folder.to_owned();
        snapshot
            .weights
            .run(move |engine, id| engine.save_for_servers(id, &folder))
            .await
    }
}

#[async_trait]
impl Adapter for LocalBackend {
    async fn snapshot(&self) -> Result<Arc<dyn Snapshot>> {
        Ok(self.take_snapshot(None).await?)
    }
}

/// Weights that never change, to sample from and score with.
struct LocalSnapshot {
    weights: WeightsHandle,
    version: Option<i64>,
}

impl Sampler for LocalSnapshot {
    fn sample(&self, request: SampleRequest) -> BoxStream<'static, Result<SampledToken>> {
        let (sender, mut tokens) = tokio::sync::mpsc::unbounded_channel();
        let command = SampleCommand {
            weights: self.weights.id,
            version: self.version,
            request,
            sender,
        };
        match self.weights.engine.send(EngineCommand::Sample(command)) {
            Ok(()) => futures::stream::poll_fn(move |context| tokens.poll_recv(context)).boxed(),
            Err(error) => futures::stream::iter([Err(error)]).boxed(),
        }
    }

    fn context_length(&self) -> usize {
        self.weights.engine.context_length
    }

    fn takes_grammars(&self) -> bool {
        true
    }

    fn grammars_are_replayed(&self) -> bool {
        true
    }
}

#[async_trait]
impl Snapshot for LocalSnapshot {
    async fn score(&self, batch: Arc<Batch>) -> Result<Logprobs> {
        self.weights.score(batch, None).await
    }

    async fn write(&self, folder: &Path) -> Result<()> {
        self.weights.save(folder).await
    }
}

/// Holds several adapters over one base model, for a server.
pub(crate) struct LocalHost {
    pub engine: Arc<EngineHandle>,
    pub model: ModelConfig,
}

#[async_trait]
impl AdapterHost for LocalHost {
    async fn train(&self, lora: Lora, start: Start<'_>) -> Result<Box<dyn Adapter>> {
        let spec = match start {
            Start::Seed(seed) => WeightsSpec {
                lora: Some(lora),
                seed,
                ..WeightsSpec::default()
            },
            Start::Saved {
                folder,
                with_optimizer,
            } => WeightsSpec {
                lora: Some(lora),
                seed: 0,
                saved: Some(folder.into()),
                with_saved_optimizer: with_optimizer,
            },
        };
        Ok(Box::new(LocalBackend::open(&self.engine, spec).await?))
    }

    async fn load(&self, saved: Option<(Lora, &Path)>) -> Result<Arc<dyn Snapshot>> {
        let weights = match saved {
            Some((lora, folder)) => {
                let spec = WeightsSpec {
                    lora: Some(lora),
                    saved: Some(folder.into()),
                    ..WeightsSpec::default()
                };
                self.engine
                    .make_weights(move |engine, id| engine.load(id, &spec))
                    .await?
            }
            None => self.engine.base_weights(),
        };
        Ok(Arc::new(LocalSnapshot {
            weights,
            version: None,
        }))
    }

    async fn tokenizer(&self) -> Result<TokenizerFiles> {
        TokenizerFiles::load_adapted(&self.model.name, self.model.start.as_deref()).await
    }
}
