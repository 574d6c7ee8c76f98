//! Replays the grammars that replies were sampled under, to find each token's mask again.
//!
//! A mask is as large as the vocabulary, so masks are made a chunk at a time and never kept.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result, ensure};
use rllm_trainer_core::{Batch, GrammarSpan};
use tch::Tensor;

use super::pack::PackedTarget;
use crate::grammar::{Constraint, Grammars};

/// Gives the masks of one pack's targets. Those of a reply must be asked for in order.
pub(super) struct Masks<'a> {
    batch: &'a Batch,
    grammars: &'a Grammars,
    /// The replies that have been begun and not finished.
    replays: HashMap<ReplyPlace, Replay>,
}

#[derive(PartialEq, Eq, Hash)]
struct ReplyPlace {
    row: usize,
    start: usize,
}

struct Replay {
    constraint: Constraint,
    /// The position of the first token that the constraint has not seen.
    position: usize,
}

impl<'a> Masks<'a> {
    pub fn new(batch: &'a Batch, grammars: &'a Grammars) -> Self {
        Self {
            batch,
            grammars,
            replays: HashMap::new(),
        }
    }

    /// Whether two targets are drawn from one distribution, and so can share a row of logits.
    pub fn share_logits(&self, first: &PackedTarget, second: &PackedTarget) -> bool {
        let beginning = |target| {
            let span = self.span(target)?;
            Some((span.positions.start, &span.grammar))
        };
        first.node == second.node && beginning(first) == beginning(second)
    }

    /// Sets each logit that its row's grammar forbids to minus infinity. `logits` is
    /// `[rows, vocabulary]`, and `targets_by_row` has the targets that share each row.
    pub fn apply(&mut self, logits: Tensor, targets_by_row: &[&[PackedTarget]]) -> Result<Tensor> {
        let is_free = |targets: &&[PackedTarget]| self.span(&targets[0]).is_none();
        if targets_by_row.iter().all(is_free) {
            return Ok(logits);
        }

        let (rows, vocabulary) = logits.size2()?;
        let mut forbidden = vec![false; (rows * vocabulary) as usize];
        let row_masks = forbidden.chunks_mut(vocabulary as usize);
        for (row_mask, targets) in row_masks.zip(targets_by_row) {
            if let Some(span) = self.span(&targets[0]) {
                row_mask.copy_from_slice(&self.replay(span, &targets[0])?);
                self.check_and_release(targets, row_mask)?;
            }
        }
        let forbidden = Tensor::f_from_slice(&forbidden)?
            .f_view([rows, vocabulary])?
            .f_to(logits.device())?;
        Ok(logits.f_masked_fill(&forbidden, f64::NEG_INFINITY)?)
    }

    fn position(&self, target: &PackedTarget) -> usize {
        self.batch.rows[target.row].targets[target.index].position
    }

    fn span(&self, target: &PackedTarget) -> Option<&'a GrammarSpan> {
        self.batch.rows[target.row].grammar_at(self.position(target))
    }

    /// Follows the target's reply up to the target, and returns what is forbidden there.
    fn replay(&mut self, span: &GrammarSpan, target: &PackedTarget) -> Result<Vec<bool>> {
        let position = self.position(target);
        let place = ReplyPlace {
            row: target.row,
            start: span.positions.start,
        };
        let replay = match self.replays.entry(place) {
            Entry::Occupied(begun) => begun.into_mut(),
            Entry::Vacant(vacant) => vacant.insert(Replay {
                constraint: self.grammars.compile(&span.grammar, &[])?,
                position: span.positions.start,
            }),
        };
        for token in &self.batch.rows[target.row].tokens[replay.position..position] {
            replay.constraint.advance(*token);
        }
        replay.position = position;
        let forbidden = replay.constraint.forbidden();
        forbidden.context("a reply does not follow the grammar that it names")
    }

    /// Checks that the mask allows each target, and forgets the replies that end here.
    fn check_and_release(&mut self, targets: &[PackedTarget], forbidden: &[bool]) -> Result<()> {
        for target in targets {
            ensure!(
                !forbidden[target.token as usize],
                "token {} was sampled where its grammar forbids it, so the sampler's grammar \
                 engine or tokenizer is not the trainer's. A server that you start yourself and \
                 give as `--inference URL` samples without grammars",
                target.token
            );
            if let Some(span) = self.span(target)
                && self.position(target) + 1 == span.positions.end
            {
                self.replays.remove(&ReplyPlace {
                    row: target.row,
                    start: span.positions.start,
                });
            }
        }
        Ok(())
    }
}
