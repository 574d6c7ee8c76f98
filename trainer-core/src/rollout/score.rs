//! Gets an episode's score, and writes it into the episode.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::Runner;
use super::failure::Failure;
use crate::config::Credit;
use crate::episode::{Episode, Step, StepAdvantage, TerminationReason, Trajectory};
use crate::flow::{EvalOutput, Evaluator};
use crate::metrics::mean;
use crate::prompts::Prompts;

/// Beyond this, the squares that estimators take stop being exact or finite.
const LARGEST_REWARD: f64 = 1e15;

impl Runner {
    /// Scores the episode by the first of these that there is: the `given` score, the reward for a
    /// timeout, the evaluator, and the agent's own rewards.
    pub(super) async fn score(
        &self,
        episode: &mut Episode,
        prompts: &Arc<Prompts>,
        given: Option<EvalOutput>,
        is_validation: bool,
    ) -> Result<(), Failure> {
        let output = if let Some(output) = given.or_else(|| self.timeout_score(episode)) {
            output
        } else if let Some(evaluator) = &self.evaluator {
            self.evaluate(evaluator.as_ref(), episode, prompts).await?
        } else if self.config.only_distills() {
            EvalOutput::default()
        } else if self.group_evaluator.is_some() {
            // This stands in until the episode's group is whole.
            EvalOutput::default()
        } else {
            agents_own_score(episode)?
        };
        let needs_advantages = !is_validation && self.group_evaluator.is_none();
        Ok(self.give_score(episode, output, needs_advantages)?)
    }

    /// With `needs_advantages`, precomputed credit must now be there for every step.
    pub(super) fn give_score(
        &self,
        episode: &mut Episode,
        output: EvalOutput,
        needs_advantages: bool,
    ) -> Result<()> {
        let credit = self.config.algorithm.credit;
        apply(episode, output, credit)?;
        if credit == Credit::Precomputed && needs_advantages {
            for step in episode.all_steps() {
                check_advantage(step)?;
            }
        }
        Ok(())
    }

    /// Scores an agent that failed after a reply. Its group may still lower the reward.
    pub(super) fn score_agent_error(&self, episode: &mut Episode, error: &str) {
        let reward = self.config.workflow.error_reward.unwrap_or(0.0);
        episode.reward = Some(reward);
        for trajectory in &mut episode.trajectories {
            trajectory.reward = Some(reward);
        }
        episode.metadata.insert("error".into(), error.into());

        self.first_agent_error.call_once(|| {
            tracing::warn!(
                "on task {}, the agent failed after the model had replied. Such a rollout counts \
                 as wrong (see `workflow.on_agent_error`): {error}",
                episode.task.id
            );
        });
    }

    pub(super) fn timeout_score(&self, episode: &Episode) -> Option<EvalOutput> {
        if episode.termination_reason != Some(TerminationReason::Timeout) {
            return None;
        }
        let reward = self.config.workflow.timeout_reward?;
        Some(EvalOutput {
            is_correct: Some(false),
            ..reward.into()
        })
    }

    /// Retries on the same episode, since sampling anew would favour those that are easy to score.
    async fn evaluate(
        &self,
        evaluator: &dyn Evaluator,
        episode: &Episode,
        prompts: &Arc<Prompts>,
    ) -> Result<EvalOutput> {
        let workflow = &self.config.workflow;
        let mut attempts = 1;
        loop {
            let evaluation = if workflow.compact_episodes {
                evaluator.evaluate(&episode.task, episode)
            } else {
                evaluator.evaluate_compact(episode, prompts)
            };
            match self.run_evaluator("the evaluator", evaluation).await {
                Ok(output) => return Ok(output),
                Err(_) if attempts < workflow.retry_limit => attempts += 1,
                Err(failure) => return Err(failure.cause),
            }
        }
    }
}

/// Removes every reward and advantage from the episode.
pub(super) fn clear(episode: &mut Episode) {
    episode.reward = None;
    episode.is_correct = false;
    for trajectory in &mut episode.trajectories {
        trajectory.reward = None;
        trajectory.advantage = None;
        for step in &mut trajectory.steps {
            step.reward = None;
            step.advantage = None;
        }
    }
}

/// Returns the score that a trusted agent gave itself.
///
/// A trajectory without a reward gets the sum of its steps', and an episode without one gets the
/// mean of its trajectories'.
fn agents_own_score(episode: &mut Episode) -> Result<EvalOutput> {
    for trajectory in &mut episode.trajectories {
        if trajectory.reward.is_none() {
            let step_rewards = trajectory.steps.iter().filter_map(|step| step.reward);
            trajectory.reward = step_rewards.reduce(|sum, reward| sum + reward);
        }
    }
    let trajectory_rewards = episode
        .trajectories
        .iter()
        .filter_map(|trajectory| trajectory.reward);
    let reward = episode
        .reward
        .or(mean(trajectory_rewards))
        .context("there is no evaluator, and the agent's episode holds no reward")?;
    Ok(EvalOutput {
        is_correct: episode.is_correct.then_some(true),
        ..reward.into()
    })
}

fn apply(episode: &mut Episode, output: EvalOutput, credit: Credit) -> Result<()> {
    count_unknown_trajectories(episode, &output);
    check_step_scores(episode, &output, credit)?;
    check_number(output.reward)?;

    for trajectory in &mut episode.trajectories {
        apply_to_trajectory(trajectory, &output)?;
    }
    episode.reward = Some(output.reward);
    episode.is_correct = output.is_correct.unwrap_or(output.reward > 0.0);
    for signal in output.signals {
        episode.metrics.insert(signal.name, signal.value);
    }
    episode.metadata.extend(output.metadata);
    if let Some(reason) = output.reason {
        episode
            .metadata
            .insert("evaluator_reason".into(), reason.into());
    }
    Ok(())
}

/// A role can be absent from one rollout, so this is no error. A misspelt name is absent from all.
fn count_unknown_trajectories(episode: &mut Episode, output: &EvalOutput) {
    for key in output.trajectories.keys() {
        let mut trajectories = episode.trajectories.iter();
        if trajectories.any(|trajectory| trajectory.uid == *key || trajectory.name == *key) {
            continue;
        }
        *episode
            .metrics
            .entry("unknown_trajectories".into())
            .or_default() += 1.0;
        tracing::warn!(
            "the evaluator scored a trajectory {key:?}, which episode {} does not have",
            episode.id
        );
    }
}

fn check_step_scores(episode: &Episode, output: &EvalOutput, credit: Credit) -> Result<()> {
    ensure!(
        output.steps.is_empty() || credit == Credit::Step,
        "rewards for `steps` need `algorithm.credit: step`"
    );
    ensure!(
        output.advantages.is_empty() || credit == Credit::Precomputed,
        "`advantages` need `algorithm.credit: precomputed`"
    );
    for id in output.steps.keys().chain(output.advantages.keys()) {
        ensure!(
            episode.all_steps().any(|step| step.id == *id),
            "the evaluator scored a step {id:?}, which the episode does not have"
        );
    }
    Ok(())
}

fn apply_to_trajectory(trajectory: &mut Trajectory, output: &EvalOutput) -> Result<()> {
    let by_uid = output.trajectories.get(&trajectory.uid);
    let by_name = output.trajectories.get(&trajectory.name);
    let reward = by_uid
        .or(by_name)
        .copied()
        .or(trajectory.reward)
        .unwrap_or(output.reward);
    check_number(reward)?;
    trajectory.reward = Some(reward);
    for signal in &output.signals {
        trajectory.signals.insert(signal.name.clone(), signal.value);
    }

    for step in &mut trajectory.steps {
        if let Some(reward) = output.steps.get(&step.id).copied().or(step.reward) {
            check_number(reward)?;
            step.reward = Some(reward);
        }
        if let Some(advantage) = output.advantages.get(&step.id) {
            step.advantage = Some(advantage.clone());
        }
    }
    Ok(())
}

fn check_number(reward: f64) -> Result<()> {
    ensure!(
        reward.abs() <= LARGEST_REWARD,
        "the score {reward:e} is not a number within ±{LARGEST_REWARD:e}"
    );
    Ok(())
}

fn check_advantage(step: &Step) -> Result<()> {
    let id = &step.id;
    let advantage = step
        .advantage
        .as_ref()
        .with_context(|| format!("step {id} was given no advantage"))?;
    match advantage {
        StepAdvantage::Uniform(advantage) => check_number(*advantage),
        StepAdvantage::PerToken(advantages) => {
            let given = advantages.len();
            let tokens = step.response_ids.len();
            ensure!(
                given == tokens,
                "step {id} has {tokens} tokens but was given {given} advantages"
            );
            for advantage in advantages {
                check_number(*advantage)?;
            }
            Ok(())
        }
    }
}
