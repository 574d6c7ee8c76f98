//! Scores the rollouts of one task together.

use anyhow::{Result, anyhow, ensure};

use super::failure::Failure;
use super::trim::trim;
use super::{Rollout, Runner};
use crate::episode::Episode;
use crate::flow::{EvalOutput, GroupEvaluator};

/// The rollouts of one task, with their final scores.
pub(crate) struct ScoredGroup {
    pub rollouts: Vec<Rollout>,
    /// The places of those that were shown to the group evaluator.
    pub(super) shown: Vec<usize>,
}

impl Runner {
    /// Gives the group evaluator's scores to the rollouts, if the run has one. Those that failed,
    /// or that a rule has scored, are not shown to it.
    pub async fn score_group(
        &self,
        mut rollouts: Vec<Rollout>,
        is_validation: bool,
    ) -> ScoredGroup {
        let places = 0..rollouts.len();
        let shown: Vec<usize> = places
            .filter(|place| self.is_shown(&rollouts[*place]))
            .collect();
        if let Some(evaluator) = self
            .group_evaluator
            .as_deref()
            .filter(|_| !shown.is_empty())
        {
            let members = rollouts.iter_mut().filter(|rollout| self.is_shown(rollout));
            self.score_shown(evaluator, members.collect(), is_validation)
                .await;
        }
        ScoredGroup { rollouts, shown }
    }

    async fn score_shown(
        &self,
        evaluator: &dyn GroupEvaluator,
        mut shown: Vec<&mut Rollout>,
        is_validation: bool,
    ) {
        for rollout in &mut shown {
            self.forget_provisional_rewards(&mut rollout.episode);
        }

        let episodes: Vec<&Episode> = shown.iter().map(|rollout| &rollout.episode).collect();
        match self.evaluate_group(evaluator, &episodes).await {
            Ok(outputs) => {
                for (rollout, output) in shown.into_iter().zip(outputs) {
                    if let Err(error) = self.rescore(&mut rollout.episode, output, is_validation) {
                        rollout.fail(error.into());
                    }
                }
            }
            Err(failure) => {
                for rollout in shown {
                    rollout.fail(anyhow!("{:#}", failure.cause).into());
                }
            }
        }
    }

    /// Whether [`Self::score_group`] has yet to decide on this rollout.
    pub fn is_shown(&self, rollout: &Rollout) -> bool {
        let episode = &rollout.episode;
        let has_fixed_reward =
            rollout.agent_error().is_some() || self.timeout_score(episode).is_some();
        self.group_evaluator.is_some() && episode.reward.is_some() && !has_fixed_reward
    }

    /// The group evaluator sees the evaluator's reward for the episode, and replaces it for each role.
    fn forget_provisional_rewards(&self, episode: &mut Episode) {
        if self.evaluator.is_none() {
            episode.reward = None;
        }
        for trajectory in &mut episode.trajectories {
            trajectory.reward = None;
        }
    }

    async fn evaluate_group(
        &self,
        evaluator: &dyn GroupEvaluator,
        episodes: &[&Episode],
    ) -> Result<Vec<EvalOutput>, Failure> {
        let mut attempts = 1;
        loop {
            let evaluation = async {
                let outputs = evaluator
                    .evaluate_group(&episodes[0].task, episodes)
                    .await?;
                let given = outputs.len();
                ensure!(
                    given == episodes.len(),
                    "it gave {given} scores for {} episodes",
                    episodes.len()
                );
                Ok(outputs)
            };
            // A wait for a slot does not count against the deadline.
            let _slot = self.slots.acquire().await;
            match self.run_evaluator("the group evaluator", evaluation).await {
                Err(_) if attempts < self.config.workflow.retry_limit => attempts += 1,
                outcome => return outcome,
            }
        }
    }

    fn rescore(
        &self,
        episode: &mut Episode,
        mut output: EvalOutput,
        is_validation: bool,
    ) -> Result<()> {
        if self.evaluator.is_some() {
            output.is_correct.get_or_insert(episode.is_correct);
            episode.metrics.extend(
                episode
                    .reward
                    .map(|reward| ("evaluator_reward".into(), reward)),
            );
        }
        // The evaluator's own words stay beside these.
        if let Some(printed) = output.metadata.shift_remove("evaluator_output") {
            output
                .metadata
                .insert("group_evaluator_output".into(), printed);
        }
        if let Some(reason) = output.reason.take() {
            output
                .metadata
                .insert("group_evaluator_reason".into(), reason.into());
        }
        self.give_score(episode, output, !is_validation)?;
        trim(episode, self.config.workflow.max_logged_mib);
        Ok(())
    }
}

impl Rollout {
    fn fail(&mut self, failure: Failure) {
        let episode = std::mem::take(&mut self.episode);
        *self = Self {
            retries: self.retries,
            versions: std::mem::take(&mut self.versions),
            ..Self::failed(self.row, episode, failure)
        };
    }
}
