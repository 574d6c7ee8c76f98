//! Watches whether a run's steps teach the model anything, and says so if they do not.

use super::stall::{self, Stall};
use crate::config::TrainConfig;
use crate::metrics::Metrics;
use crate::rollout::Rollout;

/// A stall that may be chance gets a warning once it has lasted this many steps.
const PATIENCE: usize = 3;

/// What the steps of this process have come to. A resumed run starts afresh.
#[derive(Default)]
pub(super) struct LearningWatch {
    steps: usize,
    has_learned: bool,
    has_changed_weights: bool,
    /// Why the latest step taught nothing, if it did not.
    stall: Option<Stall>,
    stalled_in_a_row: usize,
    /// How long the stall had lasted at its last warning, or 0.
    warned_at: usize,
}

impl LearningWatch {
    /// Takes note of a step, from its rollouts and the metrics of its update.
    pub fn observe(
        &mut self,
        step: usize,
        rollouts: &[&Rollout],
        update: &Metrics,
        config: &TrainConfig,
    ) {
        let has_stepped = update.get("optimizer/steps") > Some(0.0);
        let has_rate = config.training.lr > 0.0;
        self.steps += 1;
        self.has_changed_weights |= has_stepped && has_rate;

        self.stall = if !stall::has_advantage(rollouts) && update.get("teacher_kl").is_none() {
            Some(stall::diagnose(rollouts, &config.algorithm))
        } else if !has_rate {
            Some(Stall::NoLearningRate)
        } else if update.get("optimizer/skipped") > Some(0.0) && !has_stepped {
            Some(Stall::NonFiniteGradients)
        } else if !has_stepped {
            Some(Stall::Masked)
        } else {
            None
        };

        if self.stall.is_some() {
            self.stalled_in_a_row += 1;
            self.warn_if_due(step);
        } else {
            self.has_learned = true;
            self.stalled_in_a_row = 0;
            self.warned_at = 0;
        }
    }

    /// The warning comes again whenever the stall has lasted twice as long.
    fn warn_if_due(&mut self, step: usize) {
        let Some(stall) = &self.stall else { return };
        let lasted = self.stalled_in_a_row;
        let patience = if stall.may_be_chance() { PATIENCE } else { 1 };
        if lasted < patience.max(2 * self.warned_at) {
            return;
        }
        self.warned_at = lasted;
        if lasted == 1 {
            tracing::warn!("step {step} had nothing to learn from: {stall}");
        } else {
            tracing::warn!(
                "the last {lasted} steps had nothing to learn from. In step {step}, {stall}"
            );
        }
    }

    /// Returns the run's last words if none of its steps taught the model anything.
    pub fn verdict(&self) -> Option<String> {
        if self.has_learned {
            return None;
        }
        let stall = self.stall.as_ref()?;
        let steps = match self.steps {
            1 => "1 step".into(),
            count => format!("{count} steps"),
        };
        let result = if self.has_changed_weights {
            format!(
                "No token had an advantage in {steps}, so only the KL penalty moved the weights"
            )
        } else {
            format!("The weights did not change in {steps}")
        };
        Some(format!("{result}. In the last, {stall}"))
    }
}
