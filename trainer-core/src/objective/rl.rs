//! Reinforcement learning: from scored rollouts to weighted sequences.
//!
//! A token's weight starts as its advantage. The KL penalties, to the base model and to a teacher,
//! are taken off, and the rest is multiplied by the importance weight and divided as `algorithm.loss_agg_mode` says.

mod correction;
mod gap;
mod groups;
mod gspo;
mod loss;
mod minibatches;

use std::sync::Arc;

use anyhow::Result;

pub(crate) use self::gap::GapLimit;
use self::gspo::Gspo;
use self::minibatches::Minibatch;
use crate::backend::{Adam, Backend, Weights};
use crate::config::{LossKind, TisMode, TrainConfig};
use crate::episode::StepAdvantage;
use crate::metrics::{Metrics, mean};
use crate::rollout::Rollout;
use crate::teacher::Teacher;
use crate::update::{ScoredBatch, Update, WeightedSequence, batch_of};

/// Sets the rollouts' advantages, and trains on them. The rollouts give up their token rows.
pub(crate) async fn train(
    backend: &dyn Backend,
    teacher: Option<&Teacher>,
    rollouts: &mut [Rollout],
    config: &TrainConfig,
    adam: Adam,
    gap_limit: Option<GapLimit>,
    metrics: &mut Metrics,
) -> Result<()> {
    let mut objective = Objective {
        backend,
        teacher,
        config,
        gap_limit,
        teacher_kl_estimates: Vec::new(),
        gspo: Gspo::default(),
        logprob_gaps: Vec::new(),
        kl_estimates: Vec::new(),
    };
    groups::report_length_penalties(rollouts, config, metrics);
    let minibatches = objective.weighted_minibatches(rollouts).await?;
    report_sizes(rollouts, &minibatches, metrics);

    let mut update = Update::new(
        backend,
        config.token_loss(),
        adam,
        config.sampling.temperature,
    );
    let has_scored_all = !objective.logprob_gaps.is_empty();
    for mut minibatch in minibatches {
        // Once the weights have changed, a gap no longer says whether sampler and trainer agree.
        let wants_gaps = !has_scored_all && !update.has_changed_weights();
        if config.algorithm.loss == LossKind::Gspo
            && minibatch.iter().any(WeightedSequence::has_gradient)
        {
            objective
                .weigh_by_sequence_ratio(&mut minibatch, wants_gaps)
                .await
                .map_err(|error| update.mark(error))?;
            update.step(&minibatch).await?;
        } else if wants_gaps {
            objective.measured_step(&mut update, &minibatch).await?;
        } else {
            update.step(&minibatch).await?;
        }
    }

    let largest_gap = objective.logprob_gaps.iter().copied().reduce(f64::max);
    metrics.set("logprob_gap/max_abs", largest_gap);
    metrics.set("logprob_gap/mean_abs", mean(objective.logprob_gaps));
    update.report(metrics);
    let gspo = objective.gspo;
    if gspo.tokens > 0 {
        metrics.set(
            "clip_fraction",
            gspo.clipped_tokens as f64 / gspo.tokens as f64,
        );
        metrics.set("loss", mean(gspo.losses));
    }
    if let Some(kl) = mean(objective.teacher_kl_estimates) {
        metrics.set("teacher_kl", kl);
    }
    if let Some(kl) = mean(objective.kl_estimates) {
        metrics.set("kl", kl);
    }
    Ok(())
}

/// Estimates the divergence from the teacher over a validation's rollouts, as a training step does.
pub(crate) async fn divergence(teacher: &Teacher, rollouts: &mut [Rollout]) -> Result<Option<f64>> {
    for rollout in rollouts.iter_mut() {
        for trajectory in &mut rollout.episode.trajectories {
            // Only a step that has an advantage gets targets.
            for step in &mut trajectory.steps {
                step.advantage = Some(StepAdvantage::Uniform(0.0));
            }
        }
    }
    let mut minibatches = minibatches::split(rollouts, 1);
    Ok(mean(distill(teacher, &mut minibatches, 0.0).await?))
}

/// Takes `coef * (sampled - teacher's)` off each token's advantage, and returns those log-ratios.
async fn distill(teacher: &Teacher, minibatches: &mut [Minibatch], coef: f64) -> Result<Vec<f64>> {
    let rows = minibatches
        .iter()
        .flatten()
        .flat_map(|sequence| sequence.rows.clone());
    let mut logprobs = teacher.score(rows.collect()).await?.into_iter().flatten();
    let mut log_ratios = Vec::new();
    for sequence in minibatches.iter_mut().flatten() {
        log_ratios.extend(correction::penalize_kl(sequence, &mut logprobs, coef));
    }
    Ok(log_ratios)
}

/// Weighs one step's tokens, and keeps what it measures on the way.
struct Objective<'a> {
    backend: &'a dyn Backend,
    teacher: Option<&'a Teacher>,
    config: &'a TrainConfig,
    gspo: Gspo,
    /// For each token, the sampler's log-probability less the teacher's.
    teacher_kl_estimates: Vec<f64>,
    gap_limit: Option<GapLimit>,
    /// For each token, how far the trainer's log-probability is from the sampler's.
    logprob_gaps: Vec<f64>,
    /// For each token, the sampler's log-probability less the base model's.
    kl_estimates: Vec<f64>,
}

impl Objective<'_> {
    /// Every weight is final before the first optimizer step changes the model.
    async fn weighted_minibatches(&mut self, rollouts: &mut [Rollout]) -> Result<Vec<Minibatch>> {
        let algorithm = &self.config.algorithm;
        groups::assign_advantages(rollouts, self.config);
        let mut minibatches = minibatches::split(rollouts, algorithm.minibatches);
        if algorithm.kl_beta > 0.0 {
            self.penalize_kl(&mut minibatches).await?;
        }
        if let Some(teacher) = self.teacher {
            let coef = self.config.teacher.coef;
            self.teacher_kl_estimates = distill(teacher, &mut minibatches, coef).await?;
        }
        if let Some(mode) = self.config.importance_correction() {
            self.weigh_by_importance(&mut minibatches, mode).await?;
        }
        for minibatch in &mut minibatches {
            minibatches::normalize(minibatch, algorithm.loss_agg_mode);
        }
        Ok(minibatches)
    }

    async fn penalize_kl(&mut self, minibatches: &mut [Minibatch]) -> Result<()> {
        let batch = batch_of(
            minibatches.iter().flatten(),
            self.config.sampling.temperature,
        );
        let logprobs = self.backend.forward(batch, Weights::Base).await?;

        let beta = self.config.algorithm.kl_beta;
        let mut base_logprobs = logprobs.into_iter().flatten();
        for sequence in minibatches.iter_mut().flatten() {
            let log_ratios = correction::penalize_kl(sequence, &mut base_logprobs, beta);
            self.kl_estimates.extend(log_ratios);
        }
        Ok(())
    }

    async fn weigh_by_sequence_ratio(
        &mut self,
        minibatch: &mut Minibatch,
        wants_gaps: bool,
    ) -> Result<()> {
        let with_gradient = minibatch.iter().filter(|sequence| sequence.has_gradient());
        let scored = self.score(with_gradient.collect()).await?;
        if wants_gaps {
            self.judge_gaps(&scored)?;
        }
        let current = scored.logprobs.into_iter().flatten();
        self.gspo
            .weigh(minibatch, current, self.config.clip_bounds());
        Ok(())
    }

    async fn weigh_by_importance(
        &mut self,
        minibatches: &mut [Minibatch],
        mode: TisMode,
    ) -> Result<()> {
        let with_gradient = minibatches
            .iter()
            .flatten()
            .filter(|sequence| sequence.has_gradient());
        let scored = self.score(with_gradient.collect()).await?;
        self.judge_gaps(&scored)?;

        let cap = self.config.algorithm.tis_cap;
        let mut current_logprobs = scored.logprobs.into_iter().flatten();
        for sequence in minibatches.iter_mut().flatten() {
            if sequence.has_gradient() {
                correction::weigh_by_importance(sequence, &mut current_logprobs, mode, cap);
            }
        }
        Ok(())
    }

    /// Takes an optimizer step, and the gaps from its pass. If the first minibatch has no
    /// gradient, it scores one group for them.
    async fn measured_step(
        &mut self,
        update: &mut Update<'_>,
        minibatch: &[WeightedSequence],
    ) -> Result<()> {
        let stepped = match self.gap_limit {
            Some(limit) => {
                update
                    .step_if(minibatch, |scored| limit.check(scored))
                    .await?
            }
            None => update.step(minibatch).await?,
        };
        if let Some(scored) = stepped {
            self.logprob_gaps.extend(gap::gaps(&scored));
            return Ok(());
        }
        if !self.logprob_gaps.is_empty() {
            return Ok(());
        }
        let sample = minibatch.iter().take(self.config.algorithm.group_size);
        let scored = self.score(sample.collect()).await?;
        self.judge_gaps(&scored)
    }

    /// Scores the sequences under the current weights.
    async fn score(&self, sequences: Vec<&WeightedSequence>) -> Result<ScoredBatch> {
        let batch = batch_of(sequences, self.config.sampling.temperature);
        let logprobs = self
            .backend
            .forward(Arc::clone(&batch), Weights::Current)
            .await?;
        Ok(ScoredBatch { batch, logprobs })
    }

    /// Records the batch's gaps, and refuses it if they are past the limit.
    fn judge_gaps(&mut self, scored: &ScoredBatch) -> Result<()> {
        self.logprob_gaps.extend(gap::gaps(scored));
        match self.gap_limit {
            Some(limit) => limit.check(scored),
            None => Ok(()),
        }
    }
}

fn report_sizes(rollouts: &[Rollout], minibatches: &[Minibatch], metrics: &mut Metrics) {
    let trajectories_with_calls = rollouts
        .iter()
        .flat_map(|rollout| &rollout.episode.trajectories)
        .filter(|trajectory| !trajectory.steps.is_empty())
        .count();
    let mut sequences = 0;
    let mut rows = 0;
    let mut trained_tokens = 0;
    let mut backward_tokens = 0;
    for sequence in minibatches.iter().flatten() {
        sequences += 1;
        rows += sequence.rows.len();
        trained_tokens += sequence.target_count();
        if sequence.has_gradient() {
            backward_tokens += sequence.target_count();
        }
    }
    metrics.set("trajectories/left_out", trajectories_with_calls - sequences);
    metrics.set("rows/total", rows);
    metrics.set("tokens/trained", trained_tokens);
    metrics.set("tokens/backward", backward_tokens);
}
