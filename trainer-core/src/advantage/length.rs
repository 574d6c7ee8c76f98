//! DAPO's soft length penalty: 0 up to a length, and then falling in a line to its full size at the cap.

use crate::config::TrainConfig;
use crate::episode::Trajectory;

/// Returns the penalty of the trajectory's longest reply, if the run has such a penalty.
pub(crate) fn length_penalty(trajectory: &Trajectory, config: &TrainConfig) -> Option<f64> {
    let start = config.algorithm.length_penalty_start?;
    let span = (config.data.max_response_length - start) as f64;
    let lengths = trajectory.steps.iter().map(|step| step.response_ids.len());
    let excess = lengths.max().unwrap_or(0).saturating_sub(start) as f64;
    Some(config.algorithm.length_penalty * (excess / span).min(1.0))
}
