//! Supervised learning: the mean cross-entropy of the assistant's tokens.

use anyhow::Result;

use crate::backend::{Adam, Backend, Loss, Row, Weights};
use crate::metrics::Metrics;
use crate::update::{Update, WeightedSequence, batch_of};

/// Takes one optimizer step on the rows, whose targets each have the weight 1.
pub(crate) async fn train(
    backend: &dyn Backend,
    rows: Vec<Row>,
    adam: Adam,
    metrics: &mut Metrics,
) -> Result<()> {
    let mut sequence = WeightedSequence { rows };
    let tokens = sequence.target_count();
    sequence.scale(1.0 / tokens as f64);
    metrics.set("rows/total", sequence.rows.len());
    metrics.set("tokens/trained", tokens);

    let mut update = Update::new(backend, Loss::CrossEntropy, adam, 1.0);
    update.step(&[sequence]).await?;
    update.report(metrics);
    metrics.remove("clip_fraction");
    Ok(())
}

/// Returns the cross-entropy of each of the rows' targets.
pub(crate) async fn token_losses(backend: &dyn Backend, rows: Vec<Row>) -> Result<Vec<f64>> {
    let batch = batch_of([&WeightedSequence { rows }], 1.0);
    let logprobs = backend.forward(batch, Weights::Current).await?;
    Ok(logprobs
        .into_iter()
        .flatten()
        .map(|logprob| -f64::from(logprob))
        .collect())
}
