//! Runs the decoder over one pack, and sends the loss's gradient back through it in stages.

use anyhow::{Result, ensure};
use rllm_trainer_core::{Batch, Logprobs, Loss};
use tch::Tensor;
use tokio_util::sync::CancellationToken;

use super::loss::{ScoredChunk, backpropagate};
use super::masks::Masks;
use super::pack::{Pack, PackedTarget};
use crate::grammar::Grammars;
use crate::memory::Activations;
use crate::models::{Decoder, Pass};

/// Writes the logprobs of one pack's targets into those of its batch, which has been checked.
pub(crate) struct Scorer<'a> {
    pub decoder: &'a Decoder,
    pub batch: &'a Batch,
    pub grammars: &'a Grammars,
    pub pack: &'a Pack,
    pub logprobs: &'a mut Logprobs,
    /// How many tokens' logits may exist at once.
    pub logit_rows: usize,
    /// It is cancelled once nobody waits for the result.
    pub abandoned: &'a CancellationToken,
}

impl Scorer<'_> {
    pub fn forward(&mut self) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        let (embedded, pass) = self.begin()?;
        let hidden = self.run_layers(embedded, &pass)?;
        let _zero_gradient = self.run_head(&hidden, None)?;
        Ok(())
    }

    /// Adds the loss's gradient to that of the trained tensors.
    pub fn forward_backward(&mut self, loss: Loss, activations: Activations) -> Result<()> {
        if activations == Activations::Recomputed {
            return self.forward_backward_recomputing(loss);
        }
        let (embedded, pass) = self.begin()?;
        let hidden = self.run_layers(embedded, &pass)?;
        let gradient = self.run_head(&hidden, Some(loss))?;
        backpropagate(&hidden, &gradient)
    }

    /// Keeps only each layer's input, and runs the layer again in the backward pass.
    fn forward_backward_recomputing(&mut self, loss: Loss) -> Result<()> {
        let (embedded, pass) = self.begin()?;
        let mut inputs = Vec::new();
        let mut hidden = embedded.f_detach()?;
        for index in 0..self.decoder.config.layers {
            let output = tch::no_grad(|| self.run_layer(index, &hidden, &pass))?;
            inputs.push(hidden);
            hidden = output;
        }

        let mut gradient = self.run_head(&hidden, Some(loss))?;
        for (index, input) in inputs.into_iter().enumerate().rev() {
            let input = input.f_set_requires_grad(true)?;
            backpropagate(&self.run_layer(index, &input, &pass)?, &gradient)?;
            gradient = input.f_grad()?;
        }
        backpropagate(&embedded, &gradient)
    }

    /// Returns the pack's embeddings, `[tokens, hidden]`, and what its layers share.
    fn begin(&self) -> Result<(Tensor, Pass)> {
        let attention = self.pack.attention(self.decoder.placement)?;
        let recurrence = self
            .pack
            .recurrence(&self.decoder.config, self.decoder.placement)?;
        let embedded = self.decoder.embed(&self.pack.tokens)?;
        let positions = self.pack.positions.iter().copied();
        let pass = self.decoder.begin_pass(positions, attention, recurrence)?;
        Ok((embedded, pass))
    }

    fn run_layers(&self, mut hidden: Tensor, pass: &Pass) -> Result<Tensor> {
        for index in 0..self.decoder.config.layers {
            hidden = self.run_layer(index, &hidden, pass)?;
        }
        Ok(hidden)
    }

    fn run_layer(&self, index: usize, hidden: &Tensor, pass: &Pass) -> Result<Tensor> {
        self.check_wanted()?;
        self.decoder.layer(index, hidden, pass, None)
    }

    fn check_wanted(&self) -> Result<()> {
        ensure!(!self.abandoned.is_cancelled(), "the pass was abandoned");
        Ok(())
    }

    /// Scores the targets a chunk at a time, so that few logits exist at once. Returns the gradient
    /// of the loss with respect to `hidden`, `[tokens, hidden]`, which is zero without a loss.
    fn run_head(&mut self, hidden: &Tensor, loss: Option<Loss>) -> Result<Tensor> {
        let placement = self.decoder.placement;
        let mut masks = Masks::new(self.batch, self.grammars);
        let targets_by_row: Vec<_> = self
            .pack
            .targets
            .chunk_by(|first, second| masks.share_logits(first, second))
            .collect();

        let hidden = hidden.f_detach()?;
        let mut gradient = hidden.f_zeros_like()?;
        for chunk in targets_by_row.chunks(self.logit_rows) {
            self.check_wanted()?;
            let nodes = placement.indices(chunk.iter().map(|targets| targets[0].node))?;
            // `[nodes, hidden]`
            let states = hidden
                .f_index_select(0, &nodes)?
                .f_set_requires_grad(loss.is_some())?;
            let logits = masks.apply(self.decoder.logits(&states)?, chunk)?;
            self.score_chunk(logits, chunk, loss)?;
            if loss.is_some() {
                // A node has several rows if replies under different grammars start there.
                gradient = gradient.f_index_add_(0, &nodes, &states.f_grad()?)?;
            }
        }
        Ok(gradient)
    }

    /// Records the logprobs of the targets of each row of `logits`. With a loss, it also sends the
    /// gradient back through the head.
    fn score_chunk(
        &mut self,
        logits: Tensor,
        targets_by_row: &[&[PackedTarget]],
        loss: Option<Loss>,
    ) -> Result<()> {
        let vocabulary = self.decoder.config.vocabulary as usize;
        let mut targets = Vec::new();
        let mut cells = Vec::new();
        for (row, in_row) in targets_by_row.iter().enumerate() {
            for target in *in_row {
                targets.push(target);
                cells.push(row * vocabulary + target.token as usize);
            }
        }

        let scored = ScoredChunk::new(
            logits,
            cells,
            self.batch.temperature,
            self.decoder.placement,
        )?;
        for (target, logprob) in targets.iter().zip(&scored.logprobs) {
            self.logprobs[target.row][target.index] = *logprob;
        }

        let Some(loss) = loss else { return Ok(()) };
        let mut derivatives = Vec::new();
        for (packed, logprob) in targets.iter().zip(&scored.logprobs) {
            let target = &self.batch.rows[packed.row].targets[packed.index];
            derivatives.push(loss.gradient(*logprob, target) as f32);
        }
        scored.backward(&derivatives)
    }
}
