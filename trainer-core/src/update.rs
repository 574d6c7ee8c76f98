//! Optimises weighted sequences, one optimizer step for each minibatch.
//!
//! An objective decides each token's weight. This module knows nothing of rewards or groups.

mod schedule;
mod sequence;

use std::sync::Arc;

use anyhow::{Context, Result};

pub(crate) use self::sequence::{WeightedSequence, batch_of};
use crate::backend::{Adam, Backend, Batch, Logprobs, Loss, Target};
use crate::metrics::{Metrics, mean};

/// Marks an error that came after the weights had begun to change.
#[derive(Debug, thiserror::Error)]
#[error("the update failed part of the way through")]
pub(crate) struct HalfApplied;

/// The optimizer steps of one training step.
pub(crate) struct Update<'a> {
    backend: &'a dyn Backend,
    loss: Loss,
    adam: Adam,
    /// Logits are divided by this.
    temperature: f64,
    measured: Measurements,
}

#[derive(Default)]
struct Measurements {
    /// The summed loss of each minibatch.
    losses: Vec<f64>,
    grad_norms: Vec<f64>,
    tokens: usize,
    clipped_tokens: usize,
    steps: usize,
    skipped_steps: usize,
}

/// A batch, with the log-probabilities that the backend gave its targets.
pub(crate) struct ScoredBatch {
    pub batch: Arc<Batch>,
    pub logprobs: Logprobs,
}

impl ScoredBatch {
    /// Returns each target with its log-probability.
    pub fn targets(&self) -> impl Iterator<Item = (&Target, f32)> {
        let targets = self.batch.rows.iter().flat_map(|row| &row.targets);
        targets.zip(self.logprobs.iter().flatten().copied())
    }
}

impl<'a> Update<'a> {
    pub fn new(backend: &'a dyn Backend, loss: Loss, adam: Adam, temperature: f64) -> Self {
        Self {
            backend,
            loss,
            adam,
            temperature,
            measured: Measurements::default(),
        }
    }

    /// Whether an optimizer step has been applied.
    pub fn has_changed_weights(&self) -> bool {
        self.measured.steps > 0
    }

    /// Marks an error as [`HalfApplied`], if the weights have changed.
    pub fn mark(&self, error: anyhow::Error) -> anyhow::Error {
        if self.has_changed_weights() {
            error.context(HalfApplied)
        } else {
            error
        }
    }

    /// Takes one optimizer step on the sum of the minibatch's token losses.
    ///
    /// Returns the sequences that had a gradient, as scored before the step. If none had one, it
    /// takes no step and returns `None`.
    pub async fn step(&mut self, minibatch: &[WeightedSequence]) -> Result<Option<ScoredBatch>> {
        if !self.backend.is_pipelined() {
            return self.step_if(minibatch, |_| Ok(())).await;
        }
        let Some(batch) = self.batch_with_gradient(minibatch) else {
            return Ok(None);
        };
        let backward = self.backend.forward_backward(Arc::clone(&batch), self.loss);
        // The block keeps a backend from hearing of the step before the step is awaited.
        let optim_step = async { self.backend.optim_step(self.adam).await };
        let (logprobs, grad_norm) = futures::future::try_join(backward, optim_step)
            .await
            .context(HalfApplied)?;

        let scored = ScoredBatch { batch, logprobs };
        self.measured.add_loss(self.loss, &scored);
        self.measured.add_step(grad_norm);
        Ok(Some(scored))
    }

    /// Like [`Self::step`], but the optimizer step waits until `approve` has seen the scores.
    pub async fn step_if(
        &mut self,
        minibatch: &[WeightedSequence],
        approve: impl FnOnce(&ScoredBatch) -> Result<()>,
    ) -> Result<Option<ScoredBatch>> {
        let Some(batch) = self.batch_with_gradient(minibatch) else {
            return Ok(None);
        };
        let scored = match self.backward(batch, approve).await {
            Ok(scored) => scored,
            Err(error) => return Err(self.mark(error)),
        };
        let stepped = self.backend.optim_step(self.adam).await;
        let grad_norm = stepped.context(HalfApplied)?;

        self.measured.add_loss(self.loss, &scored);
        self.measured.add_step(grad_norm);
        Ok(Some(scored))
    }

    fn batch_with_gradient(&self, minibatch: &[WeightedSequence]) -> Option<Arc<Batch>> {
        let with_gradient = minibatch.iter().filter(|sequence| sequence.has_gradient());
        let batch = batch_of(with_gradient, self.temperature);
        (!batch.rows.is_empty()).then_some(batch)
    }

    async fn backward(
        &self,
        batch: Arc<Batch>,
        approve: impl FnOnce(&ScoredBatch) -> Result<()>,
    ) -> Result<ScoredBatch> {
        let backward = self.backend.forward_backward(Arc::clone(&batch), self.loss);
        let logprobs = backward.await?;
        let scored = ScoredBatch { batch, logprobs };
        approve(&scored)?;
        Ok(scored)
    }

    /// Adds the loss and the optimizer's figures to a step's metrics.
    pub fn report(self, metrics: &mut Metrics) {
        let measured = self.measured;
        metrics.set("loss", mean(measured.losses.iter().copied()));
        metrics.set("clip_fraction", measured.clip_fraction());
        metrics.set("grad_norm", mean(measured.grad_norms));
        metrics.set("optimizer/steps", measured.steps);
        metrics.set("optimizer/skipped", measured.skipped_steps);
    }
}

impl Measurements {
    fn add_loss(&mut self, loss: Loss, scored: &ScoredBatch) {
        let token_losses = scored
            .targets()
            .map(|(target, logprob)| loss.value(logprob, target));
        self.losses.push(token_losses.sum());
        for (target, logprob) in scored.targets() {
            self.tokens += 1;
            if loss.is_clipped(logprob, target) {
                self.clipped_tokens += 1;
            }
        }
    }

    fn add_step(&mut self, grad_norm: Option<f64>) {
        if grad_norm.is_some_and(|norm| !norm.is_finite()) {
            tracing::warn!("a gradient was not finite, and was not applied");
            self.skipped_steps += 1;
            return;
        }
        if let Some(norm) = grad_norm {
            self.grad_norms.push(norm);
        }
        self.steps += 1;
    }

    fn clip_fraction(&self) -> Option<f64> {
        (self.tokens > 0).then(|| self.clipped_tokens as f64 / self.tokens as f64)
    }
}
