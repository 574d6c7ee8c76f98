//! Continuous batching. A step reads: schedule, run the decoder, draw, hand out.

mod draw;
mod grammar;
mod prefix_tree;
mod scheduler;

use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use rllm_gateway::SampleRequest;
use rllm_trainer_core::config::LocalConfig;
use tch::Tensor;

use self::grammar::Grammars;
pub(crate) use self::scheduler::Receiver;
use self::scheduler::{Plan, Scheduler, Sequence};
use crate::model::{Attention, Decoder, Visibility};
use crate::native;
use crate::placement::Placement;
use crate::training::parameters::{Base, ModelSource, Parameters};

/// Bounds the copy of keys and values that one tile of single tokens gathers.
const KEYS_PER_TILE: usize = 1 << 15;

/// A sequence to sample from weights that never change.
pub(crate) struct Order {
    pub weights: Rc<Parameters>,
    pub version: Option<i64>,
    pub request: SampleRequest,
    pub receiver: Receiver,
}

struct Served {
    weights: Rc<Parameters>,
    version: Option<i64>,
    decoder: Decoder,
}

/// It serves one set of weights at a time, and the cache belongs to that set.
pub(crate) struct SamplingEngine {
    scheduler: Scheduler,
    grammars: Grammars,
    /// Each layer's keys and values, `[slots, kv_heads, head_dim]`. A CPU commits their pages only as they are used.
    cache: Vec<(Tensor, Tensor)>,
    served: Option<Served>,
    /// For other weights than those being served, or behind such an order.
    waiting: VecDeque<Order>,
    pub context_length: usize,
}

impl SamplingEngine {
    pub fn new(
        source: &ModelSource,
        placement: Placement,
        config: &LocalConfig,
        prefill_tokens: usize,
    ) -> Result<Self> {
        let (model, tokenizer) =
            (&source.config, source.side_files.iter().find(|path| path.ends_with("tokenizer.json")));
        let slot_bytes =
            2 * model.layers * (model.kv_heads * model.head_dim) as usize * placement.kind.elt_size_in_bytes();
        let affordable = (config.kv_cache_gb * (1u64 << 30) as f64) as usize / slot_bytes;
        let slots = affordable.min(config.max_sequences * model.context);
        ensure!(slots >= 2, "`local.kv_cache_gb` is too small to hold a prompt");
        if slots < model.context {
            tracing::info!("`local.kv_cache_gb` limits the model's context from {} to {slots} tokens", model.context);
        }
        let pool =
            || Tensor::f_empty([slots as i64, model.kv_heads, model.head_dim], (placement.kind, placement.device));
        let cache = (0..model.layers).map(|_| Ok((pool()?, pool()?))).collect::<Result<_>>();
        Ok(Self {
            scheduler: Scheduler::new(slots, config.max_sequences, prefill_tokens),
            cache: cache.context("cannot make room for the KV cache; lower `local.kv_cache_gb`")?,
            grammars: Grammars::new(tokenizer.cloned(), model.vocabulary as usize),
            served: None,
            waiting: VecDeque::new(),
            context_length: model.context.min(slots),
        })
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle() && self.waiting.is_empty()
    }

    pub fn add(&mut self, order: Order) {
        self.waiting.push_back(order);
    }

    /// Starts orders in turn. One for other weights waits until the engine is idle, and then takes its like along.
    fn admit(&mut self, base: &mut Base) {
        while let Some(Order { weights, version, .. }) = self.waiting.front() {
            let (weights, version) = (Rc::clone(weights), *version);
            let is_served = self.served.as_ref().is_some_and(|served| Rc::ptr_eq(&served.weights, &weights));
            if !is_served && !self.scheduler.is_idle() {
                return;
            }
            let is_next = |order: &Order| Rc::ptr_eq(&order.weights, &weights);
            let count = if is_served { 1 } else { self.waiting.len() };
            let (orders, others): (Vec<_>, Vec<_>) = self.waiting.drain(..count).partition(is_next);
            self.waiting.extend(others);
            match if is_served { Ok(()) } else { self.switch(base, weights, version) } {
                Ok(()) => orders.into_iter().for_each(|order| self.start(order)),
                Err(error) => orders.iter().for_each(|order| drop(order.receiver.send(Err(anyhow!("{error:#}"))))),
            }
        }
    }

    /// The old decoder goes before the new one is made, and the cache goes with it.
    fn switch(&mut self, base: &mut Base, weights: Rc<Parameters>, version: Option<i64>) -> Result<()> {
        self.scheduler.reset();
        self.served = None;
        let decoder = base.decoder(&weights).and_then(Decoder::freeze);
        let decoder = decoder.map_err(|error| crate::engine::explain(error, "`local.kv_cache_gb`"))?;
        self.served = Some(Served { weights, version, decoder });
        native::release_freed_memory();
        Ok(())
    }

    fn start(&mut self, Order { mut request, receiver, .. }: Order) {
        let compile = |grammar| self.grammars.compile(grammar, &request.stop_tokens);
        match request.grammar.take().map(compile).transpose().and_then(|it| self.check(&request).map(|()| it)) {
            Ok(constraint) => self.scheduler.add(Sequence::new(request, constraint, receiver)),
            Err(error) => drop(receiver.send(Err(error))),
        }
    }

    fn check(&self, request: &SampleRequest) -> Result<()> {
        let decoder = &self.served.as_ref().context("no weights are being served")?.decoder;
        ensure!(!request.prompt.is_empty() && request.max_tokens > 0, "there is nothing to sample");
        let length = request.prompt.len().saturating_add(request.max_tokens);
        ensure!(length <= self.context_length, "{length} tokens exceed the context of {}", self.context_length);
        decoder.config.check_tokens(&request.prompt)
    }

    /// Advances every running sequence. A failure goes to all of them.
    pub fn step(&mut self, base: &mut Base) {
        self.admit(base);
        if let Err(error) = tch::no_grad(|| self.try_step()) {
            let error = crate::engine::explain(error, "`local.max_sequences` or `local.micro_batch_tokens`");
            for receiver in self.scheduler.reset() {
                let _ = receiver.send(Err(anyhow!("{error:#}")));
            }
        }
    }

    fn try_step(&mut self) -> Result<()> {
        let plan = self.scheduler.schedule();
        let Some(Served { decoder, version, .. }) = self.served.as_ref().filter(|_| !plan.chunks.is_empty()) else {
            return Ok(());
        };
        let (hidden, layout) = run(decoder, &mut self.cache, &plan)?;
        if plan.ready.is_empty() {
            return Ok(());
        }
        // Sequences that have the same tokens so far share one row of logits.
        let mut rows: Vec<usize> = plan.ready.iter().map(|ready| layout.row(ready.token)).collect();
        let wanted = rows.clone();
        rows.sort_unstable();
        rows.dedup();
        let logits = decoder.logits(&hidden.f_index_select(0, &decoder.placement.indices(rows.iter().copied())?)?)?;
        let (mut draws, mut drawing, mut masked) = (Vec::new(), Vec::new(), Vec::new());
        for (ready, row) in plan.ready.iter().zip(wanted) {
            let (sequence, mut row) =
                (self.scheduler.sequence(ready.sequence), rows.partition_point(|other| *other < row));
            match sequence.constraint.as_mut().map(|it| it.bias(decoder.config.vocabulary as usize)).transpose() {
                Ok(None) => {}
                Ok(Some(bias)) => {
                    masked.push(
                        logits
                            .f_narrow(0, row as i64, 1)?
                            .f_add(&Tensor::f_from_slice(&bias)?.f_to(logits.device())?)?,
                    );
                    row = rows.len() + masked.len() - 1;
                }
                Err(error) => {
                    sequence.fail(error.context("the grammar could not be followed"));
                    continue;
                }
            }
            draws.push(sequence.next_draw(row));
            drawing.push(ready.sequence);
        }
        let logits = if masked.is_empty() { logits } else { Tensor::f_cat(&[logits, Tensor::f_cat(&masked, 0)?], 0)? };
        self.scheduler.deliver(drawing.into_iter().zip(draw::draw(&logits, &draws, decoder.placement)?), *version);
        Ok(())
    }
}

/// The row of the pass at which each of the plan's chunks starts.
struct Layout(Vec<usize>);

impl Layout {
    fn row(&self, (chunk, offset): (usize, usize)) -> usize {
        self.0[chunk] + offset
    }
}

/// Computes the plan's tokens into the cache, and returns their hidden states.
fn run(decoder: &Decoder, cache: &mut [(Tensor, Tensor)], plan: &Plan) -> Result<(Tensor, Layout)> {
    // Prompts first; then single tokens by the length of their context, so that a tile's padding is small.
    let mut order: Vec<_> = plan.chunks.iter().enumerate().collect();
    order.sort_by_key(|(_, chunk)| (chunk.tokens.len() == 1, chunk.context.len()));
    let (mut starts, mut tokens, mut positions, mut slots) = (vec![0; order.len()], vec![], vec![], vec![]);
    let mut attention = Attention::new(decoder.placement);
    let mut singles: Vec<&[usize]> = Vec::new();
    for (index, chunk) in order {
        let first = chunk.context.len() - chunk.tokens.len();
        starts[index] = tokens.len();
        tokens.extend(&chunk.tokens);
        positions.extend(first..chunk.context.len());
        slots.extend(&chunk.context[first..]);
        if chunk.tokens.len() > 1 {
            attention.push_shared(chunk.tokens.len(), &chunk.context, Visibility::Causal)?;
            continue;
        }
        let length = chunk.context.len();
        if singles.first().is_some_and(|shortest| length > 2 * shortest.len() || singles.len() * length > KEYS_PER_TILE)
        {
            attention.push_separate(&std::mem::take(&mut singles))?;
        }
        singles.push(&chunk.context);
    }
    if !singles.is_empty() {
        attention.push_separate(&singles)?;
    }
    let (pass, slots) = (decoder.begin(positions, attention)?, decoder.placement.indices(slots)?);
    let mut hidden = decoder.embed(&tokens)?;
    for (layer, (cached_keys, cached_values)) in decoder.layers.iter().zip(cache) {
        hidden = decoder.layer(layer, &hidden, &pass, &mut |keys, values| {
            Ok((cached_keys.f_index_copy_(0, &slots, &keys)?, cached_values.f_index_copy_(0, &slots, &values)?))
        })?;
    }
    Ok((hidden, Layout(starts)))
}
