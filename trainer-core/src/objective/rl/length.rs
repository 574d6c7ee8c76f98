//! DAPO's soft length penalty: 0 up to a length, and then falling in a line to its full size at the cap.

use crate::config::TrainConfig;
use crate::metrics::{Metrics, mean};
use crate::rollout::Rollout;

/// Takes the penalty of each trajectory's longest reply off its reward.
pub(super) fn penalize(rollouts: &mut [Rollout], config: &TrainConfig, metrics: &mut Metrics) {
    let Some(start) = config.algorithm.length_penalty_start else {
        return;
    };
    let span = (config.data.max_response_length - start) as f64;
    let mut penalties = Vec::new();
    for trajectory in rollouts
        .iter_mut()
        .flat_map(|rollout| &mut rollout.episode.trajectories)
    {
        let Some(reward) = &mut trajectory.reward else {
            continue;
        };
        let longest = trajectory
            .steps
            .iter()
            .map(|step| step.response_ids.len())
            .max();
        let excess = longest.unwrap_or(0).saturating_sub(start) as f64;
        let penalty = config.algorithm.length_penalty * (excess / span).min(1.0);
        *reward -= penalty;
        trajectory.signals.insert("length_penalty".into(), penalty);
        penalties.push(penalty);
    }
    metrics.set("length_penalty/mean", mean(penalties));
}
