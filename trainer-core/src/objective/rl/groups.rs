//! Sorts a step's trajectories into the groups within which rewards are compared.

use std::collections::BTreeMap;

use crate::advantage::{self, Group};
use crate::config::TrainConfig;
use crate::metrics::{Metrics, mean};
use crate::rollout::Rollout;

/// Sets the advantages of the trajectories that are trained on, and clears those of the others.
///
/// A group holds the trajectories of one role on one task.
pub(super) fn assign_advantages(rollouts: &mut [Rollout], config: &TrainConfig) {
    let algorithm = &config.algorithm;
    let mut by_role = BTreeMap::<String, BTreeMap<usize, Group>>::new();
    for rollout in rollouts {
        let ending = rollout.episode.termination_reason;
        let is_dropped = ending.is_some_and(|reason| algorithm.drop_terminations.contains(&reason));
        for trajectory in &mut rollout.episode.trajectories {
            let is_trained = trajectory.reward.is_some()
                && !is_dropped
                && !algorithm.untrained_names.contains(&trajectory.name);
            if is_trained {
                let by_task = by_role.entry(trajectory.name.clone()).or_default();
                by_task.entry(rollout.row).or_default().push(trajectory);
            } else {
                for step in &mut trajectory.steps {
                    step.advantage = None;
                }
            }
        }
    }

    for (role, by_task) in by_role {
        let mut groups: Vec<Group> = by_task.into_values().collect();
        advantage::assign(&role, &mut groups, config);
    }
}

/// Logs each trajectory's length penalty beside its reward, which stays the evaluator's.
pub(super) fn report_length_penalties(
    rollouts: &mut [Rollout],
    config: &TrainConfig,
    metrics: &mut Metrics,
) {
    let mut penalties = Vec::new();
    for rollout in rollouts {
        for trajectory in &mut rollout.episode.trajectories {
            if trajectory.reward.is_some()
                && let Some(penalty) = advantage::length_penalty(trajectory, config)
            {
                trajectory.signals.insert("length_penalty".into(), penalty);
                penalties.push(penalty);
            }
        }
    }
    if let Some(penalty) = mean(penalties) {
        metrics.set("length_penalty/mean", penalty);
    }
}
