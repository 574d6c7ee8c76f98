//! Finds out why a batch of rollouts teaches the model nothing.

use std::collections::HashMap;

use crate::config::{AlgorithmConfig, Credit};
use crate::episode::{Episode, Step, TerminationReason, Trajectory};
use crate::rollout::{Mishap, Rollout};

/// Why a step could not improve the model. Its text goes into warnings.
#[derive(Debug, thiserror::Error)]
pub(super) enum Stall {
    #[error("every rollout was skipped")]
    NoRollouts,
    #[error("every rollout failed; the first: {0}")]
    Failed(String),
    #[error("no prompt fitted, so the model never replied: {0}")]
    Overflow(String),
    #[error("the agents timed out before the model's first reply (`workflow.timeout_s`)")]
    TimedOut,
    #[error("the agents left every call before its reply's end; is their own timeout too short?")]
    AbandonedCalls,
    #[error("no agent called the model; does the agent read OPENAI_BASE_URL?")]
    NoCalls,
    #[error("`algorithm.drop_terminations` leaves out every rollout that has a reply")]
    Dropped,
    #[error("`algorithm.untrained_names` leaves out every trajectory that has a reply")]
    Untrained,
    #[error(
        "every reply to train on was sampled under a constraint that cannot be replayed, and gets no loss"
    )]
    Constrained,
    #[error("no group has {0} trajectories of one name to compare (`algorithm.min_group_size`)")]
    SmallGroups(usize),
    #[error("every advantage that the evaluator or the agent gave is 0")]
    ZeroAdvantages,
    #[error("every rollout got the reward {0}")]
    ConstantReward(f64),
    #[error("every rollout got the reward {reward}, and {circumstance}")]
    SameFate { reward: f64, circumstance: String },
    #[error("the trained rollouts of each task all got the same reward")]
    UniformGroups,
    #[error("every importance weight was 0 (`algorithm.tis_mode`)")]
    Masked,
    #[error("the learning rate is 0")]
    NoLearningRate,
    #[error("no gradient was finite")]
    NonFiniteGradients,
}

impl Stall {
    /// Whether a healthy run meets this now and then, on tasks that are too easy or too hard.
    pub fn may_be_chance(&self) -> bool {
        matches!(
            self,
            Self::ConstantReward(_)
                | Self::SameFate { .. }
                | Self::UniformGroups
                | Self::ZeroAdvantages
        )
    }
}

/// Whether any token has an advantage. A KL penalty does not count, since every token gets one.
pub(super) fn has_advantage(rollouts: &[&Rollout]) -> bool {
    let mut steps = rollouts
        .iter()
        .flat_map(|rollout| rollout.episode.all_steps());
    steps.any(step_has_advantage)
}

fn step_has_advantage(step: &Step) -> bool {
    let Some(advantage) = &step.advantage else {
        return false;
    };
    (0..step.logprobs.len()).any(|token| advantage.of_token(token) != 0.0)
}

/// Says why none of the rollouts has an advantage. It follows them on their way to the loss, and
/// names the place where the last of them drops out.
pub(super) fn diagnose(rollouts: &[&Rollout], config: &AlgorithmConfig) -> Stall {
    let Some(first) = rollouts.first() else {
        return Stall::NoRollouts;
    };
    let mut scored = rollouts.to_vec();
    scored.retain(|rollout| rollout.episode.reward.is_some());
    if scored.is_empty() {
        return Stall::Failed(first.episode.error().unwrap_or_default().into());
    }
    if !scored.iter().any(|rollout| rollout.episode.has_calls()) {
        return why_no_replies(&scored);
    }

    let mut trained = scored.clone();
    trained.retain(|rollout| rollout.episode.has_calls() && !is_dropped(&rollout.episode, config));
    if trained.is_empty() {
        return Stall::Dropped;
    }
    let mut steps = trained
        .iter()
        .flat_map(|rollout| trained_trajectories(rollout, config))
        .flat_map(|trajectory| &trajectory.steps)
        .peekable();
    if steps.peek().is_none() {
        return Stall::Untrained;
    }
    if steps.all(|step| step.logprobs.is_empty()) {
        return Stall::Constrained;
    }

    if config.credit == Credit::Precomputed {
        return Stall::ZeroAdvantages;
    }
    if largest_group(&trained, config) < config.smallest_group() {
        return Stall::SmallGroups(config.smallest_group());
    }
    why_no_contrast(&scored)
}

fn why_no_replies(rollouts: &[&Rollout]) -> Stall {
    if let Some(message) = rollouts.iter().find_map(|rollout| rollout.overflow()) {
        return Stall::Overflow(message.into());
    }
    for rollout in rollouts {
        if rollout.episode.termination_reason == Some(TerminationReason::Timeout) {
            return Stall::TimedOut;
        }
        if matches!(rollout.mishap, Some(Mishap::AbandonedCalls)) {
            return Stall::AbandonedCalls;
        }
    }
    Stall::NoCalls
}

fn is_dropped(episode: &Episode, config: &AlgorithmConfig) -> bool {
    let ending = episode.termination_reason;
    ending.is_some_and(|reason| config.drop_terminations.contains(&reason))
}

fn trained_trajectories<'a>(
    rollout: &'a Rollout,
    config: &AlgorithmConfig,
) -> impl Iterator<Item = &'a Trajectory> {
    let trajectories = rollout.episode.trajectories.iter();
    trajectories.filter(|trajectory| !config.untrained_names.contains(&trajectory.name))
}

/// Counts the most trajectories that share a task and a name.
fn largest_group(rollouts: &[&Rollout], config: &AlgorithmConfig) -> usize {
    let mut sizes = HashMap::<_, usize>::new();
    for rollout in rollouts {
        for trajectory in trained_trajectories(rollout, config) {
            *sizes.entry((rollout.row, &trajectory.name)).or_default() += 1;
        }
    }
    sizes.into_values().max().unwrap_or(0)
}

fn why_no_contrast(scored: &[&Rollout]) -> Stall {
    let mut rewards = scored.iter().filter_map(|rollout| rollout.episode.reward);
    let reward = rewards.next().unwrap_or_default();
    if rewards.any(|other| other != reward) {
        return Stall::UniformGroups;
    }
    match circumstance(scored) {
        Some(circumstance) => Stall::SameFate {
            reward,
            circumstance,
        },
        None => Stall::ConstantReward(reward),
    }
}

/// Says what befell all of the rollouts, if anything did. An evaluator is then not to blame.
fn circumstance(rollouts: &[&Rollout]) -> Option<String> {
    let first = rollouts.first()?;
    let ending = first.episode.termination_reason?;
    if rollouts
        .iter()
        .any(|rollout| rollout.episode.termination_reason != Some(ending))
    {
        return None;
    }
    match ending {
        TerminationReason::Error => Some(format!(
            "each ended in an agent error: {}",
            first.agent_error()?
        )),
        TerminationReason::MaxPromptLengthExceeded => Some(format!(
            "each overflowed the context: {}",
            first.overflow()?
        )),
        TerminationReason::MaxResponseLengthExceeded => {
            Some("the last reply of each was cut off".into())
        }
        TerminationReason::MaxTurnsExceeded => Some("each ran out of turns".into()),
        TerminationReason::Timeout => Some("each timed out (`workflow.timeout_s`)".into()),
        TerminationReason::EnvDone | TerminationReason::Unknown => None,
    }
}
