//! The async side of the engine's channel: a [`Backend`] and its [`Sampler`].

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use futures::StreamExt;
use futures::stream::BoxStream;
use rllm_gateway::{SampleRequest, SampledToken, Sampler};
use rllm_trainer_core::{Adam, Backend, Batch, Logprobs, Loss, TrainConfig, Weights, async_trait};
use tokio::sync::oneshot;

use crate::engine::{Command, Engine, Job, explain};
use crate::training::parameters::ModelSource;

const STOPPED: &str = "the local engine has stopped";

/// The way to the engine's thread, which ends with it.
struct Link {
    commands: mpsc::Sender<Command>,
    /// Declared after the sender, so that the engine has seen its channel close when this waits for it.
    _thread: Joining,
}

/// Waits for the engine to free its tensors, which it must not be doing while the process exits.
struct Joining(Option<JoinHandle<()>>);

impl Drop for Joining {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

pub(crate) struct LocalBackend(Arc<Link>);

impl LocalBackend {
    pub async fn spawn(source: ModelSource, config: TrainConfig, checkpoint: Option<PathBuf>) -> Result<Self> {
        let (commands, queue) = mpsc::channel();
        let (opened, outcome) = oneshot::channel();
        let thread =
            std::thread::Builder::new().name("engine".into()).stack_size(16 << 20).spawn(
                move || match Engine::open(source, &config, checkpoint.as_deref()) {
                    Ok(engine) => {
                        let _ = opened.send(Ok(()));
                        engine.serve(&queue);
                    }
                    Err(error) => drop(opened.send(Err(explain(error, "`local.kv_cache_gb`, or use a smaller model")))),
                },
            )?;
        outcome.await.context(STOPPED)?.map(|()| Self(Arc::new(Link { commands, _thread: Joining(Some(thread)) })))
    }

    async fn run<T: Send + 'static>(
        &self,
        command: fn(Job) -> Command,
        job: impl FnOnce(&mut Engine) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, outcome) = oneshot::channel();
        self.0.commands.send(command(Box::new(|engine| drop(done.send(job(engine)))))).map_err(|_| anyhow!(STOPPED))?;
        outcome.await.context(STOPPED)?
    }
}

#[async_trait]
impl Backend for LocalBackend {
    async fn forward(&self, batch: Arc<Batch>, weights: Weights) -> Result<Logprobs> {
        self.run(Command::Run, move |engine| engine.score(&batch, weights, None)).await
    }

    async fn forward_backward(&self, batch: Arc<Batch>, loss: Loss) -> Result<Logprobs> {
        self.run(Command::Run, move |engine| engine.score(&batch, Weights::Current, Some(loss))).await
    }

    async fn optim_step(&self, adam: Adam) -> Result<Option<f64>> {
        self.run(Command::Run, move |engine| engine.optim_step(adam).map(Some)).await
    }

    async fn publish(&self, version: i64) -> Result<Arc<dyn Sampler>> {
        let context_length = self.run(Command::RunWhenIdle, move |engine| engine.publish(version)).await?;
        Ok(Arc::new(LocalSampler { link: Arc::clone(&self.0), context_length }))
    }

    async fn save(&self, folder: &Path) -> Result<()> {
        let folder = folder.to_owned();
        self.run(Command::Run, move |engine| engine.save(&folder)).await
    }
}

/// Samples from the weights that were published last. Each token names their version.
struct LocalSampler {
    link: Arc<Link>,
    context_length: usize,
}

impl Sampler for LocalSampler {
    fn sample(&self, request: SampleRequest) -> BoxStream<'static, Result<SampledToken>> {
        let (sender, mut tokens) = tokio::sync::mpsc::unbounded_channel();
        if self.link.commands.send(Command::Sample(request, sender)).is_err() {
            return futures::stream::iter([Err(anyhow!(STOPPED))]).boxed();
        }
        futures::stream::poll_fn(move |context| tokens.poll_recv(context)).boxed()
    }

    fn context_length(&self) -> usize {
        self.context_length
    }

    fn takes_grammars(&self) -> bool {
        true
    }
}
