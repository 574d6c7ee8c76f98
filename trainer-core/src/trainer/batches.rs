//! Draws each step's tasks and rolls them out, replacing those that teach nothing if that is asked for.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;

use crate::config::TrainConfig;
use crate::dataset::{Dataset, TaskOrder};
use crate::episode::TerminationReason;
use crate::progress::Phase;
use crate::rollout::{DEFAULT_NAME, Job, Rollout, Runner, Tally, derive_seed};

pub(super) struct Batches {
    dataset: Dataset,
    order: TaskOrder,
    config: Arc<TrainConfig>,
}

#[derive(Default)]
pub(super) struct StepRollouts {
    pub kept: Vec<Rollout>,
    /// Of tasks whose rollouts all got the same rewards.
    pub filtered: Vec<Rollout>,
}

impl Batches {
    pub fn new(dataset: Dataset, config: &Arc<TrainConfig>, drawn: usize) -> Self {
        let order = TaskOrder::new(dataset.len(), config.data.shuffle.then_some(config.training.seed), drawn);
        Self { dataset, order, config: Arc::clone(config) }
    }

    pub fn drawn(&self) -> usize {
        self.order.drawn
    }

    pub fn epochs_done(&self) -> f64 {
        self.order.drawn as f64 / self.dataset.len() as f64
    }

    fn tasks_left(&self) -> usize {
        match self.config.training.total_steps {
            Some(_) => usize::MAX,
            None => (self.dataset.len() * self.config.training.total_epochs).saturating_sub(self.order.drawn),
        }
    }

    /// The run's length, as seen after `step`. Refills use up epochs, so they shorten it.
    pub fn total_steps(&self, step: usize) -> usize {
        let by_epochs = || step + self.tasks_left().div_ceil(self.config.data.train_batch_size);
        self.config.training.total_steps.unwrap_or_else(by_epochs)
    }

    pub async fn roll_out(&mut self, runner: &Arc<Runner>, step: usize) -> Result<StepRollouts> {
        let config = Arc::clone(&self.config);
        let (algorithm, size) = (&config.algorithm, config.algorithm.group_size);
        let (mut batch, mut tally) = (StepRollouts::default(), Tally::default());
        for _ in 0..=algorithm.max_refills {
            let wanted = (config.data.train_batch_size - batch.kept.len() / size).min(self.tasks_left());
            if wanted == 0 {
                break;
            }
            let mut jobs = Vec::new();
            for _ in 0..wanted {
                let (draw, row) = (self.order.drawn, self.order.draw());
                let task = Arc::new(self.dataset.task(row)?);
                jobs.extend((0..size).map(|member| {
                    let seed = derive_seed(config.training.seed, &[step, draw, member]);
                    Job { task: Arc::clone(&task), row, step, seed, is_validation: false }
                }));
            }
            let mut rollouts =
                runner.run(Phase::Rollouts, (jobs.len(), &mut tally), jobs.into_iter().map(Ok)).await?.into_iter();
            for _ in 0..wanted {
                let mut group: Vec<Rollout> = rollouts.by_ref().take(size).collect();
                name_cut_off_trajectories(&mut group);
                let is_filtered = algorithm.filter_uniform_groups && is_uniform(&group);
                if is_filtered { &mut batch.filtered } else { &mut batch.kept }.extend(group);
            }
        }
        Ok(batch)
    }
}

/// An agent that was cut off never said what its trajectory is called. Under the default name it would be a group of
/// one, and its low reward would teach nothing.
fn name_cut_off_trajectories(group: &mut [Rollout]) {
    use TerminationReason::{MaxPromptLengthExceeded, Timeout};
    let is_cut_off =
        |it: &&mut Rollout| matches!(it.episode.termination_reason, Some(Timeout | MaxPromptLengthExceeded));
    let (cut_off, finished): (Vec<_>, Vec<_>) = group.iter_mut().partition(is_cut_off);
    let mut names =
        finished.iter().flat_map(|rollout| &rollout.episode.trajectories).map(|trajectory| &trajectory.name);
    let Some(name) = names.next().filter(|first| names.all(|name| name == *first)) else { return };
    let trajectories = cut_off.into_iter().flat_map(|rollout| &mut rollout.episode.trajectories);
    trajectories.filter(|trajectory| trajectory.name == DEFAULT_NAME).for_each(|it| it.name.clone_from(name));
}

/// Whether each role got the same reward in all of a task's rollouts, and the same at each turn.
fn is_uniform(group: &[Rollout]) -> bool {
    let mut first = HashMap::new();
    group.iter().flat_map(|rollout| &rollout.episode.trajectories).all(|trajectory| {
        let of_steps = trajectory.steps.iter().enumerate().map(|(turn, step)| (Some(turn), step.reward));
        let mut rewards = of_steps.chain([(None, trajectory.reward)]).filter_map(|(turn, it)| Some((turn, it?)));
        rewards.all(|(turn, reward)| *first.entry((&trajectory.name, turn)).or_insert(reward) == reward)
    })
}
