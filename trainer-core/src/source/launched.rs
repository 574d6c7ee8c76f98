//! Draws tasks from the dataset and rolls them out.
//!
//! With `algorithm.max_staleness`, the tasks of that many steps run ahead of the updates.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::task::JoinSet;

use super::{Skipped, StepRollouts};
use crate::config::TrainConfig;
use crate::dataset::{Dataset, TaskOrder};
use crate::position::{Lineage, SourcePosition};
use crate::progress::Phase;
use crate::rollout::{Job, Rollout, Runner, Running, ScoredGroup, SkipReason, Tally, derive_seed};

pub(crate) struct Launched {
    config: Arc<TrainConfig>,
    dataset: Dataset,
    order: TaskOrder,
    /// The number of tasks drawn over all epochs. A task's place in this count is its draw.
    drawn: usize,
    /// The draws that were under way at the checkpoint, which start again.
    interrupted: VecDeque<usize>,
    running: Running<Place>,
    /// For each draw that is under way, the rollouts that have ended, by member.
    groups: BTreeMap<usize, BTreeMap<usize, Rollout>>,
    /// The whole groups that are being scored together, by draw. They stay in `groups` until then.
    scoring: JoinSet<(usize, ScoredGroup)>,
}

/// Says which rollout of which group one is.
struct Place {
    draw: usize,
    member: usize,
}

/// All the rollouts of one draw.
struct FullGroup {
    draw: usize,
    rollouts: Vec<Rollout>,
}

impl Launched {
    pub fn new(dataset: Dataset, config: &Arc<TrainConfig>, position: &SourcePosition) -> Self {
        let mut position = position.clone();
        position.move_to(dataset.fingerprint());
        let shuffle_seed = config.data.shuffle.then_some(config.training.seed);
        Self {
            config: Arc::clone(config),
            order: TaskOrder::new(dataset.len(), shuffle_seed),
            dataset,
            drawn: position.tasks_drawn,
            interrupted: position.unfinished_draws.into(),
            running: Running::new(),
            groups: BTreeMap::new(),
            scoring: JoinSet::new(),
        }
    }

    pub(super) fn dataset(&self) -> &Dataset {
        &self.dataset
    }

    pub(super) fn record(&self, position: &mut SourcePosition) {
        position.dataset = Some(self.dataset.fingerprint().into());
        position.tasks_drawn = self.drawn;
        position.unfinished_draws = self
            .groups
            .keys()
            .chain(&self.interrupted)
            .copied()
            .collect();
    }

    fn tasks_done(&self) -> usize {
        self.drawn
            .saturating_sub(self.groups.len() + self.interrupted.len())
    }

    pub(super) fn epochs_done(&self) -> f64 {
        self.tasks_done() as f64 / self.dataset.len() as f64
    }

    /// Counts the tasks that no step has taken yet, also those that are under way.
    fn tasks_left(&self) -> usize {
        let training = &self.config.training;
        if training.total_steps.is_some() {
            return usize::MAX;
        }
        (self.dataset.len() * training.total_epochs).saturating_sub(self.tasks_done())
    }

    /// Refills and stale groups use up epochs, so they shorten the run.
    pub(super) fn total_steps(&self, step: usize) -> usize {
        match self.config.training.total_steps {
            Some(total) => total,
            None => {
                step + self
                    .tasks_left()
                    .div_ceil(self.config.data.train_batch_size)
            }
        }
    }

    pub(super) async fn next_batch(
        &mut self,
        runner: &Arc<Runner>,
        step: usize,
        lineage: &Lineage,
        skipped: &mut Skipped,
    ) -> Result<StepRollouts> {
        let config = Arc::clone(&self.config);
        let algorithm = &config.algorithm;
        let batch_size = config.data.train_batch_size;
        let later_steps = self.total_steps(step - 1).saturating_sub(step);
        let groups_ahead = batch_size * algorithm.max_staleness.min(later_steps);

        let mut batch = StepRollouts::default();
        let mut tally = Tally::new(0);
        // Each round after the first replaces the groups that were filtered out.
        for _ in 0..=algorithm.max_refills {
            let kept_groups = batch.kept.len() / algorithm.group_size;
            let wanted = (batch_size - kept_groups).min(self.tasks_left());
            tally.planned += wanted * algorithm.group_size;

            // They are kept by draw, so that the batch does not depend on which ended first.
            let mut fresh = BTreeMap::new();
            while fresh.len() < wanted && self.tasks_left() > 0 {
                self.launch_up_to(wanted - fresh.len() + groups_ahead, runner, step)?;
                let group = self.next_group(runner, &mut tally).await?;
                if self.is_fresh(&group.rollouts, lineage) {
                    fresh.insert(group.draw, group.rollouts);
                } else {
                    for rollout in &group.rollouts {
                        skipped.add(&rollout.episode, SkipReason::Stale)?;
                    }
                }
            }
            for group in fresh.into_values() {
                batch.add(group, &config);
            }
        }
        Ok(batch)
    }

    fn is_fresh(&self, group: &[Rollout], lineage: &Lineage) -> bool {
        let versions = group
            .iter()
            .flat_map(|rollout| rollout.versions.iter().copied());
        let staleness = lineage.staleness(versions);
        staleness.is_some_and(|steps| steps <= self.config.algorithm.max_staleness)
    }

    /// Launches groups until `count` are under way, or no task is left.
    fn launch_up_to(&mut self, count: usize, runner: &Arc<Runner>, step: usize) -> Result<()> {
        while self.groups.len() < count.min(self.tasks_left()) {
            self.launch_group(runner, step)?;
        }
        Ok(())
    }

    fn launch_group(&mut self, runner: &Arc<Runner>, step: usize) -> Result<()> {
        let draw = self.interrupted.pop_front().unwrap_or(self.drawn);
        self.drawn = self.drawn.max(draw + 1);
        let row = self.order.row(draw);
        let task = Arc::new(self.dataset.task(row)?);
        for member in 0..self.config.algorithm.group_size {
            let job = Job {
                task: Arc::clone(&task),
                row,
                step,
                seed: derive_seed(self.config.training.seed, &[step, draw, member]),
                is_validation: false,
            };
            self.running.start(runner, Place { draw, member }, job);
        }
        self.groups.insert(draw, BTreeMap::new());
        Ok(())
    }

    /// Waits for the next group whose rollouts have all ended and are scored.
    async fn next_group(&mut self, runner: &Arc<Runner>, tally: &mut Tally) -> Result<FullGroup> {
        let workflow = &runner.config.workflow;
        loop {
            let done = tally.ended.min(tally.planned);
            runner.progress.phase(Phase::Rollouts, done, tally.planned);
            let ended = tokio::select! {
                biased;
                Some(scored) = self.scoring.join_next() => {
                    let (draw, group) = scored?;
                    self.groups.remove(&draw);
                    tally.count_scored(&group, workflow)?;
                    return Ok(FullGroup { draw, rollouts: group.rollouts });
                }
                ended = self.running.next(), if !self.running.is_empty() => ended?,
                else => bail!("no rollout is running"),
            };
            if !runner.is_shown(&ended.rollout) {
                tally.count(&ended.rollout, workflow)?;
            }

            let Place { draw, member } = ended.key;
            let group = self.groups.entry(draw).or_default();
            group.insert(member, ended.rollout);
            if group.len() == self.config.algorithm.group_size {
                let rollouts = std::mem::take(group).into_values().collect();
                let runner = Arc::clone(runner);
                self.scoring
                    .spawn(async move { (draw, runner.score_group(rollouts, false).await) });
            }
        }
    }

    pub(super) async fn shut_down(&mut self) {
        self.scoring.shutdown().await;
        self.running.shut_down().await;
    }
}
