//! Scores batches and computes their gradients. A batch is split into packs, the [`Scorer`] runs
//! the decoder over each, and the optimizer applies the sum of their gradients.

mod loss;
mod masks;
pub(crate) mod optimizer;
mod pack;
mod scorer;

use anyhow::{Context, Result, ensure};
use rllm_trainer_core::{Batch, Row};

pub(crate) use self::pack::{Pack, split};
pub(crate) use self::scorer::Scorer;
use crate::models::ModelConfig;

/// Checks that the model can score every row of a batch.
pub(crate) fn check(config: &ModelConfig, batch: &Batch) -> Result<()> {
    for (index, row) in batch.rows.iter().enumerate() {
        check_row(config, row)
            .with_context(|| format!("row {index} of the batch cannot be trained on"))?;
    }
    Ok(())
}

fn check_row(config: &ModelConfig, row: &Row) -> Result<()> {
    for target in &row.targets {
        ensure!(
            (1..row.tokens.len()).contains(&target.position),
            "a target is outside it"
        );
        config.check_tokens(target.token.as_slice())?;
    }
    config.check_tokens(&row.tokens)
}
