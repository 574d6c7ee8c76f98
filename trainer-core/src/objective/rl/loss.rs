//! Chooses the per-token loss, and how to correct for samples from another distribution.

use crate::backend::Loss;
use crate::config::{LossKind, TisMode, TrainConfig};

/// The ratios beyond which a loss is clipped.
#[derive(Clone, Copy)]
pub(super) struct ClipBounds {
    pub low: f64,
    pub high: f64,
}

impl TrainConfig {
    /// The loss that backends are asked for.
    #[doc(hidden)]
    pub fn token_loss(&self) -> Loss {
        let algorithm = &self.algorithm;
        if self.corrects_in_the_loss() {
            return Loss::Cispo {
                low: 0.0,
                high: algorithm.tis_cap,
            };
        }
        let ClipBounds { low, high } = self.clip_bounds();
        match algorithm.loss {
            // GSPO's ratio and its clip are already in the weights.
            LossKind::ImportanceSampling | LossKind::Gspo => Loss::ImportanceSampling,
            LossKind::Ppo => Loss::Ppo { low, high },
            LossKind::Cispo => Loss::Cispo { low, high },
        }
    }

    pub(super) fn clip_bounds(&self) -> ClipBounds {
        let algorithm = &self.algorithm;
        ClipBounds {
            low: 1.0 - algorithm.eps_clip,
            high: 1.0 + algorithm.eps_clip_high.unwrap_or(algorithm.eps_clip),
        }
    }

    /// Returns the truncated importance sampling that needs a pass of its own over the batch.
    pub(super) fn importance_correction(&self) -> Option<TisMode> {
        match self.algorithm.tis_mode {
            Some(TisMode::Off) => None,
            None if self.corrects_by_default() && !self.corrects_in_the_loss() => {
                Some(TisMode::Token)
            }
            mode => mode,
        }
    }

    /// Older weights and outside servers both sample from another distribution than the trainer's.
    fn corrects_by_default(&self) -> bool {
        let is_off_policy = self.algorithm.max_staleness > 0 || self.inference.is_used();
        is_off_policy && self.algorithm.tis_mode.is_none()
    }

    /// With one optimizer step a batch, every loss has the gradient of the capped ratio times the
    /// logprob's, which is CISPO's. That saves the pass that scores the batch first.
    fn corrects_in_the_loss(&self) -> bool {
        self.corrects_by_default()
            && self.algorithm.minibatches == 1
            && self.algorithm.loss != LossKind::Gspo
    }
}
