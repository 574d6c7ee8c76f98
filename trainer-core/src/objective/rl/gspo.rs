//! GSPO: one clipped ratio for a sequence, which is the geometric mean of its tokens' ratios.
//!
//! A token's loss is `-min(s A, clip(s) A)`. Its gradient is that of the token's logprob times
//! `-s A`, or 0 where the clip holds. So `s` is folded into the weights, and backends need no such loss.

use super::loss::ClipBounds;
use crate::update::WeightedSequence;

/// What a step's sequences came to, before their weights were changed.
#[derive(Default)]
pub(super) struct Gspo {
    /// The loss of each minibatch.
    pub losses: Vec<f64>,
    pub tokens: usize,
    pub clipped_tokens: usize,
}

impl Gspo {
    /// Reweighs the sequences that have a gradient, given their targets' current logprobs.
    pub fn weigh(
        &mut self,
        minibatch: &mut [WeightedSequence],
        current: impl IntoIterator<Item = f32>,
        bounds: ClipBounds,
    ) {
        let mut current = current.into_iter();
        let mut loss = 0.0;
        for sequence in minibatch.iter_mut().filter(|it| it.has_gradient()) {
            let mut log_ratio = 0.0;
            for (target, logprob) in sequence.targets_mut().zip(&mut current) {
                log_ratio += f64::from(logprob - target.logprob);
                target.logprob = logprob;
            }
            let ratio = (log_ratio / sequence.target_count() as f64).exp();

            for target in sequence.targets_mut() {
                let advantage = f64::from(target.advantage);
                let clipped = ratio.min(bounds.high).max(bounds.low) * advantage;
                let is_clipped = clipped < ratio * advantage;
                loss -= clipped.min(ratio * advantage);
                target.advantage = if is_clipped {
                    0.0
                } else {
                    (ratio * advantage) as f32
                };
                self.tokens += 1;
                self.clipped_tokens += usize::from(is_clipped);
            }
        }
        self.losses.push(loss);
    }
}
