//! The thread that owns every tensor. Plain vectors cross its channel.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rllm_gateway::SampleRequest;
use rllm_trainer_core::config::LocalConfig;
use rllm_trainer_core::internal::Lora;
use rllm_trainer_core::{Adam, Batch, Logprobs, Loss};

use crate::placement::Placement;
use crate::sampling::{Order, Receiver, SamplingEngine};
use crate::threads::Threads;
use crate::training::optimizer::{self, AdamW};
use crate::training::parameters::{Base, ModelSource, Parameters};
use crate::{native, training};

/// Calls come in bursts. After a first one, we wait for a pause this long, so that they start in the same step.
const BURST_PAUSE: Duration = Duration::from_millis(3);
const LONGEST_BURST: Duration = Duration::from_millis(60);

/// Names a set of weights in the engine.
pub(crate) type WeightsId = u64;
pub(crate) const BASE: WeightsId = 0;

pub(crate) enum Command {
    Sample { weights: WeightsId, version: Option<i64>, request: SampleRequest, receiver: Receiver },
    Run(Box<dyn FnOnce(&mut Engine) + Send>),
}

/// How to make a set of weights.
#[derive(Default)]
pub(crate) struct Recipe {
    /// `None` is the whole model.
    pub lora: Option<Lora>,
    pub seed: u64,
    pub saved: Option<PathBuf>,
    pub with_saved_optimizer: bool,
}

pub(crate) struct Engine {
    base: Base,
    pub weights: HashMap<WeightsId, Rc<Parameters>>,
    /// Of the weights that are being trained.
    optimizers: HashMap<WeightsId, AdamW>,
    pub sampling: SamplingEngine,
    token_budget: usize,
    threads: Threads,
}

impl Engine {
    pub fn open(source: ModelSource, config: &LocalConfig) -> Result<Self> {
        native::keep_freed_memory();
        let placement = Placement::choose(config)?;
        let token_budget = config.micro_batch_tokens.unwrap_or(if placement.device.is_cuda() { 4096 } else { 256 });
        Ok(Self {
            sampling: SamplingEngine::new(&source, placement, config, token_budget)?,
            base: Base::new(source, placement),
            weights: HashMap::from([(BASE, Rc::default())]),
            optimizers: HashMap::new(),
            token_budget,
            threads: Threads::new(),
        })
    }

    /// Runs commands in order, and sampling steps between them, until the last sender is gone.
    pub fn serve(mut self, commands: &mpsc::Receiver<Command>) {
        loop {
            let mut waiting = Vec::new();
            if self.sampling.is_idle() {
                let Ok(command) = commands.recv() else { return };
                waiting.push(command);
                let started = Instant::now();
                while matches!(waiting.last(), Some(Command::Sample { .. }))
                    && started.elapsed() < LONGEST_BURST
                    && let Ok(command) = commands.recv_timeout(BURST_PAUSE)
                {
                    waiting.push(command);
                }
            }
            waiting.extend(commands.try_iter());
            for command in waiting {
                match command {
                    Command::Sample { weights, version, request, receiver } => match self.get(weights) {
                        Ok(weights) => self.sampling.add(Order { weights, version, request, receiver }),
                        Err(error) => drop(receiver.send(Err(error))),
                    },
                    Command::Run(job) => job(&mut self),
                }
            }
            self.threads.adapt();
            self.sampling.step(&mut self.base);
        }
    }

    fn get(&self, id: WeightsId) -> Result<Rc<Parameters>> {
        self.weights.get(&id).cloned().context("those weights are gone")
    }

    pub fn load_base(&mut self) -> Result<()> {
        self.base.load().map(drop)
    }

    pub fn load(&mut self, id: WeightsId, recipe: &Recipe) -> Result<()> {
        self.weights.insert(id, Rc::new(self.base.parameters(recipe.lora, recipe.saved.as_deref(), recipe.seed)?));
        Ok(())
    }

    pub fn load_for_training(&mut self, id: WeightsId, recipe: &Recipe) -> Result<()> {
        self.load(id, recipe)?;
        let (weights, placement) = (self.get(id)?, self.base.placement);
        weights.tensors.values().try_for_each(|tensor| tensor.f_set_requires_grad(true).map(drop))?;
        let mut optimizer = AdamW::new(&weights.tensors, placement)?;
        let saved = recipe.saved.as_deref().filter(|_| recipe.with_saved_optimizer);
        saved.map_or(Ok(()), |folder| optimizer.restore(folder, placement))?;
        self.optimizers.insert(id, optimizer);
        Ok(())
    }

    pub fn snapshot(&mut self, of: WeightsId, id: WeightsId) -> Result<()> {
        self.weights.insert(id, Rc::new(self.get(of)?.snapshot(self.base.placement.kind)?));
        Ok(())
    }

    /// Sequences that are waiting for these weights keep them until they end.
    pub fn free(&mut self, id: WeightsId) {
        self.weights.remove(&id);
        self.optimizers.remove(&id);
    }

    pub fn score(&mut self, id: WeightsId, batch: &Batch, loss: Option<Loss>) -> Result<Logprobs> {
        training::check(&self.base.source.config, batch)?;
        let weights = self.get(id)?;
        let scored = training::run(&self.base.decoder(&weights)?, batch, loss, self.token_budget, &mut self.threads);
        if scored.is_err() && loss.is_some() {
            // Half a batch's gradient must not reach a later step.
            optimizer::clear_gradients(&weights.tensors)?;
        }
        scored.map_err(|error| explain(error, "`local.micro_batch_tokens` or `local.kv_cache_gb`"))
    }

    pub fn optim_step(&mut self, id: WeightsId, adam: Adam) -> Result<f64> {
        let weights = self.get(id)?;
        self.optimizers.get_mut(&id).context("those weights are not being trained")?.step(&weights.tensors, adam)
    }

    pub fn save(&self, id: WeightsId, folder: &Path) -> Result<()> {
        self.base.save(&*self.get(id)?, folder)?;
        self.optimizers.get(&id).map_or(Ok(()), |optimizer| optimizer.save(folder))
    }
}

/// Cuts libtorch's C++ backtrace off an error, and names the `settings` to lower if memory ran out.
pub(crate) fn explain(error: anyhow::Error, settings: &str) -> anyhow::Error {
    let message = format!("{error:#}");
    let first_line = message.lines().next().unwrap_or_default();
    if first_line.contains("out of memory") || first_line.contains("can't allocate memory") {
        return anyhow!("memory ran out; lower {settings}: {first_line}");
    }
    anyhow!("{first_line}")
}
