//! One step: schedule, run a forward pass, draw tokens, and deliver them.

use std::sync::atomic::Ordering;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::cache::Cache;
use super::draw::{self, Draw};
use super::fused::FusedRunner;
use super::pass::{self, PassOutput};
use super::scheduler::{Ready, Scheduler};
use super::sequence::ActiveSequence;
use crate::counters::TOKENS_COMPUTED;
use crate::models::Decoder;

pub(super) fn run(
    decoder: &Decoder,
    fused: Option<&mut FusedRunner>,
    cache: &mut Cache,
    scheduler: &mut Scheduler,
    version: Option<i64>,
) -> Result<()> {
    let plan = scheduler.schedule();
    if plan.chunks.is_empty() {
        return Ok(());
    }
    let tokens = plan.chunks.iter().map(|chunk| chunk.tokens.len()).sum();
    TOKENS_COMPUTED.fetch_add(tokens, Ordering::Relaxed);

    let fused_output = match fused {
        Some(runner) => pass::run_fused(runner, decoder.placement, &cache.keys_values, &plan)?,
        None => None,
    };
    let output = match fused_output {
        Some(output) => output,
        None => pass::run(decoder, cache, &plan)?,
    };
    if plan.ready.is_empty() {
        return Ok(());
    }
    draw_and_deliver(decoder, &output, &plan.ready, scheduler, version)
}

fn draw_and_deliver(
    decoder: &Decoder,
    output: &PassOutput,
    ready: &[Ready],
    scheduler: &mut Scheduler,
    version: Option<i64>,
) -> Result<()> {
    let placement = decoder.placement;

    // Sequences that have the same tokens so far share one row of logits.
    let mut rows: Vec<_> = ready
        .iter()
        .map(|ready| output.row(ready.last_token))
        .collect();
    rows.sort_unstable();
    rows.dedup();
    // `[rows, vocabulary]`
    let logits = decoder.logits(
        &output
            .hidden
            .f_index_select(0, &placement.indices(rows.iter().copied())?)?,
    )?;
    let logits = logits.f_to_kind(Kind::Float)?;

    let mut draws = Draws::default();
    for ready in ready {
        let row = rows.partition_point(|row| *row < output.row(ready.last_token));
        draws.add(
            ready.sequence,
            scheduler.sequence(ready.sequence),
            &logits,
            row,
        )?;
    }
    let logits = if draws.masked_rows.is_empty() {
        logits
    } else {
        Tensor::f_cat(&[logits, Tensor::f_cat(&draws.masked_rows, 0)?], 0)?
    };

    let drawn = draw::draw(&logits, &draws.draws, placement)?;
    scheduler.deliver(draws.sequences.into_iter().zip(drawn), version);
    Ok(())
}

/// The draws of one step.
#[derive(Default)]
struct Draws {
    draws: Vec<Draw>,
    /// The index of the sequence that each draw is for.
    sequences: Vec<usize>,
    /// A sequence with a grammar draws from a masked copy of its row, `[1, vocabulary]`. The copies
    /// are numbered on from the last row of the logits.
    masked_rows: Vec<Tensor>,
}

impl Draws {
    /// Adds a sequence's draw from a row of `logits`. A failing grammar ends only its sequence.
    fn add(
        &mut self,
        index: usize,
        sequence: &mut ActiveSequence,
        logits: &Tensor,
        mut row: usize,
    ) -> Result<()> {
        if let Some(constraint) = &mut sequence.constraint {
            let (rows, _) = logits.size2()?;
            let forbidden = match constraint.forbidden() {
                Ok(forbidden) => Tensor::f_from_slice(&forbidden)?.f_to(logits.device())?,
                Err(error) => {
                    sequence.fail(error.context("the grammar could not be followed"));
                    return Ok(());
                }
            };
            let masked = logits
                .f_narrow(0, row as i64, 1)?
                .f_masked_fill(&forbidden, f64::NEG_INFINITY)?;
            row = rows as usize + self.masked_rows.len();
            self.masked_rows.push(masked);
        }
        self.draws.push(sequence.next_draw(row));
        self.sequences.push(index);
        Ok(())
    }
}
