//! Samples replies with continuous batching.
//!
//! Each step admits waiting requests and then advances every running sequence, either by one
//! forward pass that mixes prefill and decode, or by a burst of decode steps on the fused kernels.

mod burst;
mod cache;
mod draw;
mod free_slots;
mod fused;
mod pass;
mod prefix_tree;
mod saved_states;
mod scheduler;
mod sequence;
mod step;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow, ensure};
use rllm_gateway::SampleRequest;
use rllm_trainer_core::config::LocalConfig;

use self::cache::Cache;
use self::fused::FusedRunner;
use self::prefix_tree::PrefixTree;
use self::scheduler::Scheduler;
use self::sequence::ActiveSequence;
pub(crate) use self::sequence::TokenSender;
use crate::counters::TOKENS_COMPUTED;
use crate::error::explain;
use crate::grammar::{Constraint, Grammars};
use crate::kernels::Kernels;
use crate::layers::{LONGEST_RUN, Runs};
use crate::memory::CacheSize;
use crate::models::{Decoder, FusedDecoder};
use crate::weights::{BaseModel, Parameters};

/// The most decode steps in a burst. More would waste work on sequences that end early, and keep
/// new ones waiting.
const BURST_STEPS: usize = 8;
/// The slots that a sequence can grow into on a CPU before it must go on elsewhere.
const CPU_HEADROOM: usize = 64;
/// A running sequence needs one saved state, and at least as many again are kept for checkpoints.
const FEWEST_STATES_FOR_A_SEQUENCE: usize = 2;
/// More saved states than this for each sequence would only hold episodes that are over.
const MOST_STATES_FOR_A_SEQUENCE: usize = 8;

/// A request to sample one sequence from weights that never change.
pub(crate) struct Request {
    pub weights: Rc<Parameters>,
    pub version: Option<i64>,
    pub sample: SampleRequest,
    pub sender: TokenSender,
}

/// The weights that are being sampled from.
struct Served {
    weights: Rc<Parameters>,
    version: Option<i64>,
    decoder: Decoder,
}

/// Serves one set of weights at a time. The KV cache belongs to that set.
pub(crate) struct SamplingEngine {
    scheduler: Scheduler,
    grammars: Grammars,
    /// This is declared before the cache, so that its CUDA graphs are dropped first.
    fused: Option<FusedRunner>,
    /// It is empty while training has the memory.
    cache: Cache,
    cache_size: CacheSize,
    served: Option<Served>,
    /// Requests for other weights than those being served, and any that came after such a request.
    waiting: VecDeque<Request>,
    pub context_length: usize,
}

impl SamplingEngine {
    pub fn new(
        base: &BaseModel,
        grammars: Grammars,
        affordable: CacheSize,
        config: &LocalConfig,
        prefill_tokens: usize,
    ) -> Result<Self> {
        let model = &base.source.config;
        let slots = affordable
            .slots
            .min(config.max_sequences * (model.context + BURST_STEPS));
        let states = affordable
            .states
            .min(config.max_sequences * MOST_STATES_FOR_A_SEQUENCE);
        let max_sequences = match model.delta_net() {
            Some(_) => config
                .max_sequences
                .min(states / FEWEST_STATES_FOR_A_SEQUENCE),
            None => config.max_sequences,
        };
        ensure!(
            slots >= 2 && max_sequences > 0,
            "there is no room for a KV cache; set `local.kv_cache_gb`, \
             or use a smaller model or LoRA"
        );
        if slots < model.context {
            tracing::info!(
                "`local.kv_cache_gb` limits the model's context from {} to {slots} tokens",
                model.context
            );
        }
        if max_sequences < config.max_sequences {
            tracing::info!(
                "`local.kv_cache_gb` has room for the recurrent states of {max_sequences} \
                 sequences at once"
            );
        }
        if base.placement.fast.kernels && !FusedDecoder::takes(model) {
            tracing::info!(
                "for this model, `kernels` fuses only the loss, and `graphs` does nothing"
            );
        }
        // Attention is fastest on long runs of neighbouring slots, but a CPU pays for each page.
        let headroom = if base.placement.device.is_cuda() {
            LONGEST_RUN
        } else {
            CPU_HEADROOM
        };
        let tree = PrefixTree::new(slots, headroom, states);
        Ok(Self {
            scheduler: Scheduler::new(tree, max_sequences, prefill_tokens),
            grammars,
            fused: None,
            cache: Cache::default(),
            cache_size: CacheSize { slots, states },
            served: None,
            waiting: VecDeque::new(),
            context_length: model.context.min(slots),
        })
    }

    /// Frees the KV cache, and the decoder too if nothing is running. Running sequences are
    /// preempted, and prefill again in the next cache. Returns whether there was a cache.
    pub fn yield_memory(&mut self) -> bool {
        let had_cache = !self.cache.is_empty();
        self.scheduler.preempt_all();
        if let Some(fused) = &mut self.fused {
            fused.forget_cache();
        }
        self.cache = Cache::default();
        self.drop_idle_decoder();
        had_cache
    }

    pub fn drop_idle_decoder(&mut self) {
        if self.scheduler.is_idle() {
            self.served = None;
        }
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle() && self.waiting.is_empty()
    }

    pub fn add(&mut self, request: Request) {
        self.waiting.push_back(request);
    }

    /// Starts waiting requests in order. One for other weights waits until nothing is running.
    fn admit(&mut self, base: &mut BaseModel) {
        while let Some(next) = self.waiting.front() {
            if self.is_serving(&next.weights) {
                if let Some(request) = self.waiting.pop_front() {
                    self.start(request);
                }
            } else if self.scheduler.is_idle() {
                self.admit_all_for(base, Rc::clone(&next.weights), next.version);
            } else {
                return;
            }
        }
    }

    fn is_serving(&self, weights: &Rc<Parameters>) -> bool {
        self.served
            .as_ref()
            .is_some_and(|served| Rc::ptr_eq(&served.weights, weights))
    }

    /// Switches to these weights, and starts every request that is waiting for them.
    fn admit_all_for(
        &mut self,
        base: &mut BaseModel,
        weights: Rc<Parameters>,
        version: Option<i64>,
    ) {
        let (requests, others): (Vec<_>, Vec<_>) = self
            .waiting
            .drain(..)
            .partition(|request| Rc::ptr_eq(&request.weights, &weights));
        self.waiting.extend(others);

        if let Err(error) = self.switch(base, weights, version) {
            for request in &requests {
                let _ = request.sender.send(Err(anyhow!("{error:#}")));
            }
            return;
        }
        for request in requests {
            self.start(request);
        }
    }

    fn switch(
        &mut self,
        base: &mut BaseModel,
        weights: Rc<Parameters>,
        version: Option<i64>,
    ) -> Result<()> {
        self.scheduler.reset();
        // The old decoder goes before the new one is made, so that they never share the memory.
        self.served = None;
        let decoder = self
            .prepare_decoder(base, &weights)
            .map_err(|error| explain(error, "`local.kv_cache_gb`"))?;
        self.served = Some(Served {
            weights,
            version,
            decoder,
        });
        Ok(())
    }

    /// Makes the plain decoder of these weights, and gives them to the fused one if that is in use.
    fn prepare_decoder(&mut self, base: &mut BaseModel, weights: &Parameters) -> Result<Decoder> {
        let decoder = base.decoder(weights)?;
        if decoder.placement.can_flash
            && FusedDecoder::takes(&decoder.config)
            && let Some(kernels) = Kernels::of(decoder.placement)
        {
            let is_over_base = !weights.is_whole_model();
            let earlier = self.fused.take();
            self.fused = Some(FusedRunner::new(
                &decoder,
                kernels,
                is_over_base,
                self.cache_size.slots,
                earlier,
            )?);
        }
        decoder.freeze()
    }

    fn start(&mut self, request: Request) {
        let Request {
            mut sample, sender, ..
        } = request;
        match self.accept(&mut sample) {
            Ok(constraint) => self
                .scheduler
                .add(ActiveSequence::new(sample, constraint, sender)),
            Err(error) => {
                let _ = sender.send(Err(error));
            }
        }
    }

    /// Compiles a request's grammar, if it has one, and checks that the request can be sampled.
    fn accept(&mut self, request: &mut SampleRequest) -> Result<Option<Constraint>> {
        let constraint = match request.grammar.take() {
            Some(grammar) => Some(self.grammars.compile(&grammar, &request.stop_tokens)?),
            None => None,
        };
        self.check(request)?;
        Ok(constraint)
    }

    fn check(&self, request: &SampleRequest) -> Result<()> {
        let served = self
            .served
            .as_ref()
            .context("no weights are being served")?;
        ensure!(
            !request.prompt.is_empty() && request.max_tokens > 0,
            "there is nothing to sample"
        );
        let length = request.prompt.len().saturating_add(request.max_tokens);
        ensure!(
            length <= self.context_length,
            "{length} tokens exceed the context of {}",
            self.context_length
        );
        served.decoder.config.check_tokens(&request.prompt)
    }

    /// Advances every running sequence. A failure goes to all of them.
    pub fn step(&mut self, base: &mut BaseModel) {
        self.admit(base);
        if let Err(error) = tch::no_grad(|| self.try_step()) {
            let error = explain(
                error,
                "`local.kv_cache_gb`, `local.max_sequences` or `local.micro_batch_tokens`",
            );
            for sender in self.scheduler.reset() {
                let _ = sender.send(Err(anyhow!("{error:#}")));
            }
        }
    }

    fn try_step(&mut self) -> Result<()> {
        let Some(served) = &self.served else {
            return Ok(());
        };
        if self.scheduler.is_idle() {
            return Ok(());
        }
        if self.cache.is_empty() {
            self.cache = Cache::allocate(&served.decoder, self.cache_size)?;
        }

        if let Some(fused) = &mut self.fused
            && let Some(lanes) = self.scheduler.begin_burst(BURST_STEPS, Runs::suit)
        {
            let drawn = burst::run(fused, &served.decoder, &self.cache.keys_values, &lanes)?;
            TOKENS_COMPUTED.fetch_add(drawn.iter().map(Vec::len).sum(), Ordering::Relaxed);
            self.scheduler.end_burst(lanes, drawn, served.version);
            return Ok(());
        }
        step::run(
            &served.decoder,
            self.fused.as_mut(),
            &mut self.cache,
            &mut self.scheduler,
            served.version,
        )
    }
}
