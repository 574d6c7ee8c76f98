//! The thread that owns every tensor. It takes commands from a channel, which only plain data
//! crosses, and runs sampling steps between them.

mod free_memory;
pub(crate) mod handle;
pub(crate) mod scoring;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rllm_gateway::SampleRequest;
use rllm_trainer_core::internal::Lora;
use rllm_trainer_core::{Adam, TrainConfig};

use crate::grammar::Grammars;
use crate::memory::Footprint;
use crate::placement::{Placement, to_vec};
use crate::sampling::{Request, SamplingEngine, TokenSender};
use crate::threads::Threads;
use crate::training::optimizer::{self, AdamW};
use crate::weights::{BaseModel, ModelSource, Parameters};
use crate::{cpu, native};

/// Requests tend to arrive together. After a first one we wait for a pause this long, so that they
/// all start in the same step.
const ARRIVAL_PAUSE: Duration = Duration::from_millis(3);
/// We stop waiting for that pause after this long.
const LONGEST_WAIT: Duration = Duration::from_millis(60);

/// Names a set of weights in the engine.
pub(crate) type WeightsId = u64;
/// The id of the base model, which is never freed.
pub(crate) const BASE: WeightsId = 0;

pub(crate) enum EngineCommand {
    Sample(SampleCommand),
    Run(Box<dyn FnOnce(&mut Engine) + Send>),
}

pub(crate) struct SampleCommand {
    pub weights: WeightsId,
    pub version: Option<i64>,
    pub request: SampleRequest,
    pub sender: TokenSender,
}

/// Says how to make a set of weights.
#[derive(Default)]
pub(crate) struct WeightsSpec {
    /// Without an adapter, the weights are a whole model.
    pub lora: Option<Lora>,
    /// The seed of a new adapter.
    pub seed: u64,
    /// A checkpoint's folder to load the weights from.
    pub saved: Option<PathBuf>,
    pub with_saved_optimizer: bool,
}

pub(crate) struct Engine {
    base: BaseModel,
    pub weights: HashMap<WeightsId, Rc<Parameters>>,
    /// Each set of weights that is being trained has an optimizer.
    optimizers: HashMap<WeightsId, AdamW>,
    /// The weights that have had a backward pass since their last optimizer step.
    with_gradient: HashSet<WeightsId>,
    /// The weights whose gradient holds only part of a batch, and must not be applied.
    partial_gradients: HashSet<WeightsId>,
    /// This is `None` where outside servers sample, so that training has all the memory.
    sampling: Option<SamplingEngine>,
    grammars: Grammars,
    budget: Budget,
    /// Once memory has run out, no training pass plans with more bytes than this.
    memory_ceiling: usize,
    threads: Threads,
}

impl Engine {
    pub fn open(source: ModelSource, config: &TrainConfig) -> Result<Self> {
        native::keep_freed_memory();
        let local = &config.local;
        let mut placement = Placement::choose(local)?;
        let model = &source.config;
        let group = (model.heads / model.kv_heads) as usize;
        placement.has_cpu_attention &= cpu::attention::takes_heads(group, model.head_dim as usize);
        placement.can_flash &= model.suits_flash_attention();
        placement.enter()?;

        let budget = Budget::new(local.micro_batch_tokens, placement);
        let grammars = Grammars::new(source.tokenizer(), model.vocabulary as usize);
        let base = BaseModel::new(source, placement);
        let sampling = if config.inference.is_used() {
            None
        } else {
            let available = free_memory::on_gpu(placement);
            let trains_all = config.model.lora_rank.is_none();
            let cache = footprint(&base).cache_size(local.kv_cache_gb, available, trains_all);
            Some(SamplingEngine::new(
                &base,
                grammars.clone(),
                cache,
                local,
                budget.prefill_tokens,
            )?)
        };
        Ok(Self {
            base,
            weights: HashMap::from([(BASE, Rc::default())]),
            optimizers: HashMap::new(),
            with_gradient: HashSet::new(),
            partial_gradients: HashSet::new(),
            sampling,
            grammars,
            budget,
            memory_ceiling: usize::MAX,
            threads: Threads::new(),
        })
    }

    /// Runs commands in order, and sampling steps between them, until the last sender is gone.
    pub fn serve(mut self, queue: &mpsc::Receiver<EngineCommand>) {
        loop {
            let mut commands = Vec::new();
            if !self.is_sampling() {
                let Some(first_commands) = self.threads.while_idle(|| wait_for_commands(queue))
                else {
                    return;
                };
                commands = first_commands;
            }
            commands.extend(queue.try_iter());
            for command in commands {
                match command {
                    EngineCommand::Sample(command) => self.start_sampling(command),
                    EngineCommand::Run(job) => job(&mut self),
                }
            }

            self.threads.adapt();
            if let Some(sampling) = &mut self.sampling {
                sampling.step(&mut self.base);
            }
        }
    }

    fn start_sampling(&mut self, command: SampleCommand) {
        let weights = match self.get(command.weights) {
            Ok(weights) => weights,
            Err(error) => {
                let _ = command.sender.send(Err(error));
                return;
            }
        };
        let Some(sampling) = &mut self.sampling else {
            let _ = command
                .sender
                .send(Err(anyhow!("this backend only trains")));
            return;
        };
        sampling.add(Request {
            weights,
            version: command.version,
            sample: command.request,
            sender: command.sender,
        });
    }

    fn is_sampling(&self) -> bool {
        self.sampling
            .as_ref()
            .is_some_and(|sampling| !sampling.is_idle())
    }

    /// The most tokens that a sampled sequence may have.
    pub fn context_length(&self) -> usize {
        match &self.sampling {
            Some(sampling) => sampling.context_length,
            None => self.base.source.config.context,
        }
    }

    fn get(&self, id: WeightsId) -> Result<Rc<Parameters>> {
        self.weights
            .get(&id)
            .cloned()
            .context("those weights are gone")
    }

    /// Loads the model as a server holds it, with any adapter that it was given as a part of it.
    pub fn load_base(&mut self) -> Result<()> {
        self.base.load()?;
        self.base.freeze_given_adapter()
    }

    /// Stores the adapter that was given with the model under the new `id`.
    pub fn load_given_adapter(&mut self, id: WeightsId) -> Result<()> {
        self.weights.insert(id, Rc::new(self.base.given_adapter()?));
        Ok(())
    }

    pub fn load(&mut self, id: WeightsId, spec: &WeightsSpec) -> Result<()> {
        let saved = spec.saved.as_deref();
        let parameters = self.base.parameters(spec.lora, saved, spec.seed)?;
        self.weights.insert(id, Rc::new(parameters));
        Ok(())
    }

    pub fn load_for_training(&mut self, id: WeightsId, spec: &WeightsSpec) -> Result<()> {
        self.load(id, spec)?;
        let weights = self.get(id)?;
        for tensor in weights.tensors.values() {
            let _ = tensor.f_set_requires_grad(true)?;
        }

        let mut optimizer = AdamW::new(&weights.tensors, self.base.placement)?;
        if spec.with_saved_optimizer
            && let Some(folder) = &spec.saved
        {
            optimizer.restore(folder, self.base.placement)?;
        }
        self.optimizers.insert(id, optimizer);
        Ok(())
    }

    /// Stores a copy of the weights `original` under the new `id`.
    pub fn snapshot(&mut self, original: WeightsId, id: WeightsId) -> Result<()> {
        let copy = self.get(original)?.snapshot(self.base.placement.kind)?;
        self.weights.insert(id, Rc::new(copy));
        Ok(())
    }

    /// Forgets a set of weights. Sequences that are sampled from them keep them until they end.
    pub fn free(&mut self, id: WeightsId) {
        self.weights.remove(&id);
        self.optimizers.remove(&id);
        self.with_gradient.remove(&id);
        self.partial_gradients.remove(&id);
    }

    /// Applies and clears the gradient, and returns its norm.
    pub fn optim_step(&mut self, id: WeightsId, adam: Adam) -> Result<f64> {
        let weights = self.get(id)?;
        self.with_gradient.remove(&id);
        if self.partial_gradients.remove(&id) {
            optimizer::clear_gradients(&weights.tensors)?;
            bail!(
                "a backward pass since the last step failed part of the way, \
                 so the whole gradient was dropped"
            );
        }
        self.optimizers
            .get_mut(&id)
            .context("those weights are not being trained")?
            .step(&weights.tensors, adam)
    }

    pub fn randomize(&mut self, id: WeightsId, seed: u64) -> Result<()> {
        let weights = self.get(id)?;
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        for tensor in weights.tensors.values() {
            let values: Vec<f32> = (0..tensor.numel())
                .map(|_| random.random_range(-0.03..0.03))
                .collect();
            let values = self.base.placement.upload(&values)?;
            tensor.f_detach()?.f_copy_(&values.f_view_as(tensor)?)?;
        }
        self.with_gradient.remove(&id);
        optimizer::clear_gradients(&weights.tensors)
    }

    pub fn gradient(&self, id: WeightsId) -> Result<Vec<f32>> {
        let mut whole = Vec::new();
        for gradient in optimizer::copy_gradients(&self.get(id)?.tensors)?.values() {
            whole.extend(to_vec::<f32>(gradient)?);
        }
        Ok(whole)
    }

    pub fn save(&self, id: WeightsId, folder: &Path) -> Result<()> {
        self.base.save(&*self.get(id)?, folder)?;
        if let Some(optimizer) = self.optimizers.get(&id) {
            optimizer.save(folder)?;
        }
        Ok(())
    }

    pub fn save_for_servers(&self, id: WeightsId, folder: &Path) -> Result<()> {
        self.base.save_for_servers(&*self.get(id)?, folder)
    }
}

/// Blocks until a command comes, and then gathers the sampling requests that closely follow it.
/// Returns `None` once the last sender is gone.
fn wait_for_commands(queue: &mpsc::Receiver<EngineCommand>) -> Option<Vec<EngineCommand>> {
    let mut commands = vec![queue.recv().ok()?];
    let started = Instant::now();
    while matches!(commands.last(), Some(EngineCommand::Sample(_)))
        && started.elapsed() < LONGEST_WAIT
        && let Ok(command) = queue.recv_timeout(ARRIVAL_PAUSE)
    {
        commands.push(command);
    }
    Some(commands)
}

fn footprint(base: &BaseModel) -> Footprint<'_> {
    let model = &base.source.config;
    let placement = base.placement;
    let copied_heads = if placement.has_cpu_attention {
        0
    } else if placement.fast.flash_attention {
        model.kv_heads
    } else {
        model.heads
    };
    Footprint {
        model,
        element_bytes: placement.kind.elt_size_in_bytes(),
        copied_heads: copied_heads as usize,
    }
}

/// How many tokens a pass aims for.
struct Budget {
    /// This is for a training pack, which is smaller if memory is short.
    tokens: usize,
    prefill_tokens: usize,
    /// Whether a pack that is half over the budget recomputes its layers, whatever memory is free.
    bounds_memory: bool,
}

impl Budget {
    fn new(setting: Option<usize>, placement: Placement) -> Self {
        let is_gpu = placement.device.is_cuda();
        let can_measure = free_memory::for_training(placement).is_some();
        let prefill_tokens = if is_gpu { 4096 } else { 1024 };
        let tokens = if is_gpu && can_measure {
            16_384
        } else {
            prefill_tokens
        };
        Self {
            tokens: setting.unwrap_or(tokens),
            prefill_tokens: setting.unwrap_or(prefill_tokens),
            // A CPU's memory is shared with other programs, so the setting has the last word there.
            bounds_memory: !can_measure || (!is_gpu && setting.is_some()),
        }
    }
}
