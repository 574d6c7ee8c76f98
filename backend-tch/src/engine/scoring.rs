//! Scores a batch within the memory that there is, and tries again with less if that runs out.

use anyhow::Result;
use rllm_trainer_core::{Batch, Logprobs, Loss};
use tokio_util::sync::CancellationToken;

use super::free_memory;
use super::{Engine, WeightsId, footprint};
use crate::error::{explain, is_out_of_memory};
use crate::grammar::Grammars;
use crate::memory::{Activations, Allowance, PassSize};
use crate::models::Decoder;
use crate::native;
use crate::training::{self, Pack, Scorer, optimizer};
use crate::weights::Parameters;

/// The sampler gives up its memory if a pack of this many tokens would not fit beside it.
const ROOMY_PACK_TOKENS: usize = 2048;

struct Job<'a> {
    weights: &'a Parameters,
    batch: &'a Batch,
    grammars: Grammars,
    loss: Option<Loss>,
    abandoned: &'a CancellationToken,
}

/// A pack, and how it is to be run.
struct MicroBatch {
    pack: Pack,
    activations: Activations,
    logit_rows: usize,
    /// An allowance under which it would be split or take less memory, if it can.
    smaller_allowance: Option<usize>,
}

impl Engine {
    /// Returns the logprobs of a batch's targets. With a loss, it also adds to the gradient.
    pub fn score(
        &mut self,
        id: WeightsId,
        batch: &Batch,
        loss: Option<Loss>,
        abandoned: &CancellationToken,
    ) -> Result<Logprobs> {
        training::check(&self.base.source.config, batch)?;
        let weights = self.get(id)?;
        let job = Job {
            weights: &weights,
            batch,
            grammars: self.grammars.clone(),
            loss,
            abandoned,
        };
        let adds_to_a_gradient = loss.is_some() && !self.with_gradient.insert(id);
        let scored = self.score_until_it_fits(&job, adds_to_a_gradient);
        if scored.is_err() && loss.is_some() {
            self.partial_gradients.insert(id);
        }
        scored.map_err(|error| explain(error, "the length of an episode or the size of the model"))
    }

    /// A pass that fails has added a part of its gradient, so the whole batch starts again. That
    /// spares every other batch a copy of the gradient.
    fn score_until_it_fits(&mut self, job: &Job, adds_to_a_gradient: bool) -> Result<Logprobs> {
        let parameters = &job.weights.tensors;
        let mut earlier_gradients = Default::default();
        if adds_to_a_gradient {
            earlier_gradients = optimizer::copy_gradients(parameters)?;
        }
        let mut ceiling = self.memory_ceiling;
        'attempts: loop {
            let decoder = self.base.decoder(job.weights)?;
            let rows = job.batch.rows.iter();
            let mut logprobs: Logprobs = rows.map(|row| vec![0.0; row.targets.len()]).collect();
            for micro_batch in self.plan(job, ceiling)? {
                self.threads.adapt();
                let Err(error) = micro_batch.run(job, &decoder, &mut logprobs) else {
                    continue;
                };
                let description = micro_batch.describe();
                if !is_out_of_memory(&error) {
                    return Err(error.context(description));
                }
                if !self.yield_samplers_memory() {
                    let Some(smaller) = micro_batch.smaller_allowance else {
                        return Err(error.context(description));
                    };
                    ceiling = smaller;
                }
                tracing::warn!("memory ran out {description}; trying the batch again with less");
                if job.loss.is_some() {
                    optimizer::restore_gradients(parameters, &earlier_gradients)?;
                }
                free_memory::give_back(self.base.placement)?;
                continue 'attempts;
            }
            // The shortage may pass, so each batch tries a little more.
            self.memory_ceiling = ceiling.saturating_add(ceiling / 16 + (1 << 20));
            free_memory::note_peak(self.base.placement);
            return Ok(logprobs);
        }
    }

    /// Splits the batch by the memory that is free, and takes the sampler's if that is too little.
    fn plan(&mut self, job: &Job, ceiling: usize) -> Result<Vec<MicroBatch>> {
        // On a CPU, an idle sampler is about to get new weights, so its packed ones are of no use.
        if job.loss.is_some()
            && !self.base.placement.device.is_cuda()
            && let Some(sampling) = &mut self.sampling
        {
            sampling.drop_idle_decoder();
        }
        let allowance = self.allowance(job, ceiling)?;
        let planned = self.split(job, allowance);
        let roomy = PassSize::of_row(ROOMY_PACK_TOKENS);
        let free = self.allowance(job, usize::MAX)?;
        let mut sizes = planned
            .iter()
            .map(|planned| planned.pack.size())
            .chain([roomy]);
        if sizes.all(|size| free.fits(size, job.when_kept())) {
            return Ok(planned);
        }
        self.yield_samplers_memory();
        native::release_freed_memory();
        Ok(self.split(job, self.allowance(job, ceiling)?))
    }

    /// Returns whether the sampler had any.
    fn yield_samplers_memory(&mut self) -> bool {
        self.sampling
            .as_mut()
            .is_some_and(|sampling| sampling.yield_memory())
    }

    fn allowance(&self, job: &Job, ceiling: usize) -> Result<Allowance<'_>> {
        let placement = self.base.placement;
        let for_gradients = optimizer::missing_gradient_bytes(&job.weights.tensors)?;
        let usable = free_memory::for_training(placement).unwrap_or(usize::MAX);
        Ok(Allowance {
            footprint: footprint(&self.base),
            bytes: usable.saturating_sub(for_gradients).min(ceiling),
            most_logits: if placement.device.is_cuda() {
                1 << 28
            } else {
                1 << 23
            },
        })
    }

    fn split(&self, job: &Job, allowance: Allowance) -> Vec<MicroBatch> {
        let fits = |size, activations| match activations {
            Activations::Kept => allowance.fits(size, job.when_kept()),
            Activations::Recomputed => allowance.fits(size, activations),
        };
        let mut planned = Vec::new();
        for pack in training::split(&job.batch.rows, self.budget.tokens, fits) {
            let size = pack.size();
            let is_over_budget =
                self.budget.bounds_memory && 2 * size.tokens > 3 * self.budget.tokens;
            let activations = if fits(size, Activations::Kept) && !is_over_budget {
                job.when_kept()
            } else {
                Activations::Recomputed
            };
            let is_smallest = pack.is_one_path()
                && activations == Activations::Recomputed
                && allowance.has_fewest_logits();
            let half = allowance.needed(size, activations).min(allowance.bytes) / 2;
            planned.push(MicroBatch {
                pack,
                activations,
                logit_rows: allowance.logit_rows(),
                smaller_allowance: (!is_smallest && allowance.bytes > 0).then_some(half),
            });
        }
        planned
    }
}

impl Job<'_> {
    /// A pass with no backward keeps as little as one that recomputes.
    fn when_kept(&self) -> Activations {
        match self.loss {
            Some(_) => Activations::Kept,
            None => Activations::Recomputed,
        }
    }
}

impl MicroBatch {
    fn run(&self, job: &Job, decoder: &Decoder, logprobs: &mut Logprobs) -> Result<()> {
        let mut scorer = Scorer {
            decoder,
            batch: job.batch,
            grammars: &job.grammars,
            pack: &self.pack,
            logprobs,
            logit_rows: self.logit_rows,
            abandoned: job.abandoned,
        };
        match job.loss {
            Some(loss) => scorer.forward_backward(loss, self.activations)?,
            None => scorer.forward()?,
        }
        #[cfg(test)]
        simulated::run_out_of_memory(self.pack.tokens.len())?;
        Ok(())
    }

    fn describe(&self) -> String {
        let tokens = self.pack.tokens.len();
        let longest = self.pack.longest_row();
        format!("in a micro-batch of {tokens} tokens, whose longest row has {longest}")
    }
}

/// Lets a test run out of memory at the worst moment, when the pack's gradient has been added.
#[cfg(test)]
pub(crate) mod simulated {
    use std::cell::Cell;

    thread_local! {
        pub static MOST_TOKENS: Cell<usize> = const { Cell::new(usize::MAX) };
        pub static FAILURES: Cell<usize> = const { Cell::new(0) };
    }

    pub(super) fn run_out_of_memory(tokens: usize) -> anyhow::Result<()> {
        if tokens > MOST_TOKENS.get() {
            FAILURES.set(FAILURES.get() + 1);
            anyhow::bail!("CUDA out of memory");
        }
        Ok(())
    }
}
