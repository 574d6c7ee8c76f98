//! Turns the rewards of groups of trajectories into advantages.

mod estimator;
mod length;

use std::collections::BTreeMap;

pub(crate) use self::length::length_penalty;
use crate::config::{AlgorithmConfig, Credit, Estimator, TrainConfig};
use crate::episode::{Step, StepAdvantage, Trajectory};

/// The trajectories of one name on one task.
pub(crate) type Group<'a> = Vec<&'a mut Trajectory>;

/// Sets the advantage of every trajectory and step of one role. Those that have nothing to be
/// compared with get none.
pub(crate) fn assign(role: &str, groups: &mut [Group], config: &TrainConfig) {
    let algorithm = &config.algorithm;
    let estimator = algorithm
        .estimators
        .get(role)
        .copied()
        .unwrap_or(algorithm.name);
    match algorithm.credit {
        Credit::Trajectory => assign_by_trajectory(estimator, groups, config),
        Credit::Step => assign_by_step(estimator, groups, algorithm),
        Credit::Precomputed => {}
    }
    if algorithm.credit != Credit::Trajectory {
        for trajectory in groups.iter_mut().flatten() {
            summarize(trajectory);
        }
    }
}

/// Compares whole trajectories. Every step gets its trajectory's advantage.
fn assign_by_trajectory(estimator: Estimator, groups: &mut [Group], config: &TrainConfig) {
    let mut rewards = Vec::new();
    for group in groups.iter() {
        let mut of_group = Vec::new();
        for trajectory in group {
            let penalty = length_penalty(trajectory, config).unwrap_or_default();
            of_group.push(trajectory.reward.unwrap_or_default() - penalty);
        }
        rewards.push(of_group);
    }

    let advantages = estimator::estimate(estimator, &rewards, &config.algorithm);
    let trajectories = groups.iter_mut().flatten();
    for (trajectory, advantage) in trajectories.zip(advantages.into_iter().flatten()) {
        trajectory.advantage = advantage;
        for step in &mut trajectory.steps {
            step.advantage = advantage.map(StepAdvantage::Uniform);
        }
    }
}

/// The k-th steps of a group's trajectories, which form a group of their own.
#[derive(Default)]
struct Turn<'a> {
    steps: Vec<&'a mut Step>,
    rewards: Vec<f64>,
}

/// Compares the steps of each turn. A step without a reward takes its trajectory's.
fn assign_by_step(estimator: Estimator, groups: &mut [Group], config: &AlgorithmConfig) {
    let mut turns = BTreeMap::<_, Turn>::new();
    for (group_index, group) in groups.iter_mut().enumerate() {
        for trajectory in group {
            let fallback = trajectory.reward.unwrap_or_default();
            for (turn_index, step) in trajectory.steps.iter_mut().enumerate() {
                let turn = turns.entry((group_index, turn_index)).or_default();
                turn.rewards.push(step.reward.unwrap_or(fallback));
                turn.steps.push(step);
            }
        }
    }

    let rewards: Vec<_> = turns.values().map(|turn| turn.rewards.clone()).collect();
    let advantages = estimator::estimate(estimator, &rewards, config);
    let steps = turns.into_values().flat_map(|turn| turn.steps);
    for (step, advantage) in steps.zip(advantages.into_iter().flatten()) {
        step.advantage = advantage.map(StepAdvantage::Uniform);
    }
}

/// Sets the trajectory's own advantage, which is only logged, to the mean over its tokens.
fn summarize(trajectory: &mut Trajectory) {
    let tokens = trajectory.steps.iter().filter_map(|step| {
        let advantage = step.advantage.as_ref()?;
        Some((0..step.response_ids.len()).map(|token| advantage.of_token(token)))
    });
    trajectory.advantage = crate::metrics::mean(tokens.flatten());
}

impl StepAdvantage {
    pub(crate) fn of_token(&self, index: usize) -> f64 {
        match self {
            Self::Uniform(advantage) => *advantage,
            Self::PerToken(advantages) => advantages.get(index).copied().unwrap_or_default(),
        }
    }
}
