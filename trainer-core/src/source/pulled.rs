//! Makes batches of the sessions of agents that run elsewhere.
//!
//! Every session that the gateway's feed gives is trained on, waiting for its group, or skipped.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt};
use rllm_gateway::internal::EndedSession;

use super::feed::Feed;
use super::waiting::{Member, Waiting};
use super::{Skipped, StepRollouts};
use crate::config::TrainConfig;
use crate::dataset::{Dataset, session_task};
use crate::episode::Task;
use crate::position::{FeedPosition, Lineage, SourcePosition};
use crate::progress::Phase;
use crate::rollout::{Adoption, Rollout, Runner, SkipReason, Tally};

/// Unfilled groups may hold this many batches' sessions, and at least [`LEAST_ROOM`].
const BATCHES_OF_ROOM: usize = 16;
const LEAST_ROOM: usize = 4096;
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Pulled {
    config: Arc<TrainConfig>,
    tasks: Option<TasksById>,
    feed: Feed,
    waiting: Waiting,
}

/// A dataset, with the first row that has each id.
struct TasksById {
    dataset: Dataset,
    rows: HashMap<String, usize>,
}

impl TasksById {
    fn new(dataset: Dataset) -> Result<Self> {
        let mut rows = HashMap::new();
        for row in 0..dataset.len() {
            rows.entry(dataset.task(row)?.id).or_insert(row);
        }
        Ok(Self { dataset, rows })
    }
}

impl Pulled {
    /// A run with an evaluator reads the sessions that are closed, and any other the scored ones.
    pub fn new(
        tasks: Option<Dataset>,
        config: &Arc<TrainConfig>,
        has_evaluator: bool,
        position: &SourcePosition,
    ) -> Result<Self> {
        let state = if has_evaluator { "closed" } else { "scored" };
        let feed = position.feed.clone().unwrap_or(FeedPosition {
            state: state.into(),
            ..FeedPosition::default()
        });
        ensure!(
            feed.state == state,
            "a resumed run cannot gain or lose its evaluator: it could train a session twice"
        );
        ensure!(
            position.tasks_drawn == 0,
            "a resumed run cannot lose its agent: it would train on its own rollouts again"
        );
        Ok(Self {
            config: Arc::clone(config),
            tasks: tasks.map(TasksById::new).transpose()?,
            feed: Feed::new(feed),
            waiting: Waiting::new(config.algorithm.group_size),
        })
    }

    pub(super) fn total_steps(&self) -> usize {
        self.config.training.total_steps.unwrap_or(usize::MAX)
    }

    /// Counts the sessions that are neither trained on nor skipped yet.
    pub(super) fn waiting(&self) -> usize {
        self.waiting.members().count() + self.feed.left_to_reread()
    }

    pub(super) fn position(&self) -> FeedPosition {
        self.feed.position(&self.waiting)
    }

    pub(super) async fn next_batch(
        &mut self,
        runner: &Runner,
        lineage: &Lineage,
        skipped: &mut Skipped,
    ) -> Result<StepRollouts> {
        self.skip_stale_sessions(lineage, skipped)?;

        let config = Arc::clone(&self.config);
        let algorithm = &config.algorithm;
        let batch_size = config.data.train_batch_size;
        let most_groups = batch_size * (1 + algorithm.max_refills);
        let mut batch = StepRollouts::default();
        let mut tally = Tally::new(batch_size * algorithm.group_size);
        let mut kept_groups = 0;
        let mut taken_groups = 0;
        let mut reminded = Instant::now();
        while kept_groups < batch_size && taken_groups < most_groups {
            if let Some(members) = self.waiting.ready.pop_front() {
                let group = members.into_iter().map(|member| Rollout {
                    row: taken_groups,
                    ..member.rollout
                });
                let group = runner.score_group(group.collect(), false).await;
                tally.count_scored(&group, &config.workflow)?;
                if batch.add(group.rollouts, &config) {
                    kept_groups += 1;
                }
                taken_groups += 1;
                continue;
            }

            let arrived = batch.kept.len() + self.waiting.largest_unfilled();
            runner
                .progress
                .phase(Phase::Rollouts, arrived, tally.planned);
            if reminded.elapsed() > REMINDER_INTERVAL {
                self.log_reminder(kept_groups);
                reminded = Instant::now();
            }
            self.pull(runner, lineage, &mut tally, skipped).await?;
            self.settle_unfilled(skipped)?;
        }
        Ok(batch)
    }

    /// The last update made every waiting session a step older, so they are grouped afresh.
    fn skip_stale_sessions(&mut self, lineage: &Lineage, skipped: &mut Skipped) -> Result<()> {
        for drained in self.waiting.drain() {
            let if_stale = if drained.was_ready {
                SkipReason::Stale
            } else {
                SkipReason::Unfilled
            };
            self.admit(drained.member, lineage, if_stale, skipped)?;
        }
        Ok(())
    }

    fn log_reminder(&self, kept_groups: usize) {
        tracing::info!(
            "waiting for {state} sessions: {kept_groups} of {batch_size} groups are full, \
             and {waiting} sessions wait for a group of {group_size} with the same `task_id`",
            state = self.feed.state,
            batch_size = self.config.data.train_batch_size,
            waiting = self.waiting(),
            group_size = self.config.algorithm.group_size,
        );
    }

    /// Reads one page of the feed, and lets each of its sessions wait or skips it.
    async fn pull(
        &mut self,
        runner: &Runner,
        lineage: &Lineage,
        tally: &mut Tally,
        skipped: &mut Skipped,
    ) -> Result<()> {
        let sessions = self
            .feed
            .next_sessions(&runner.gateway, &mut self.waiting, skipped)
            .await?;
        let mut adoptions = Vec::new();
        for session in sessions {
            let task = self.task_of(&session)?;
            adoptions.push(async move {
                let cursor = session.cursor;
                anyhow::Ok((cursor, runner.adopt(session, task, lineage).await?))
            });
        }

        let at_once = self.config.workflow.n_parallel_tasks;
        let mut adoptions = futures::stream::iter(adoptions).buffered(at_once);
        while let Some((cursor, adoption)) = adoptions.try_next().await? {
            match adoption {
                Adoption::Skipped(episode, reason) => skipped.add(&episode, reason)?,
                Adoption::Accepted(rollout) => {
                    if !runner.is_shown(&rollout) {
                        tally.count(&rollout, &self.config.workflow)?;
                    }
                    let member = Member {
                        cursor,
                        arrived: Instant::now(),
                        rollout,
                    };
                    self.admit(member, lineage, SkipReason::Stale, skipped)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn dataset(&self) -> Option<&Dataset> {
        Some(&self.tasks.as_ref()?.dataset)
    }

    /// Returns the dataset's task with the session's task id, or else the session's own task.
    fn task_of(&self, session: &EndedSession) -> Result<Task> {
        let own = session_task(&session.task, &self.config.data);
        if let Some(tasks) = &self.tasks
            && let Some(row) = tasks.rows.get(&own.id)
        {
            return tasks.dataset.task(*row);
        }
        Ok(own)
    }

    /// Lets a session wait for its group, unless it failed or its weights are too old.
    fn admit(
        &mut self,
        member: Member,
        lineage: &Lineage,
        if_stale: SkipReason,
        skipped: &mut Skipped,
    ) -> Result<()> {
        let rollout = &member.rollout;
        if rollout.episode.reward.is_none() {
            return skipped.add(&rollout.episode, SkipReason::Failed);
        }
        let staleness = lineage.staleness(rollout.versions.iter().copied());
        if staleness.is_none_or(|steps| steps > self.config.algorithm.max_staleness) {
            return skipped.add(&rollout.episode, if_stale);
        }
        self.waiting.add(member);
        Ok(())
    }

    /// A group that will wait no longer goes ahead as it is, if it is large enough to compare in.
    fn settle_unfilled(&mut self, skipped: &mut Skipped) -> Result<()> {
        let algorithm = &self.config.algorithm;
        let sessions_in_batch = self.config.data.train_batch_size * algorithm.group_size;
        let room = (BATCHES_OF_ROOM * sessions_in_batch).max(LEAST_ROOM);
        let patience = Duration::from_secs_f64(self.config.workflow.timeout_s);
        for group in self.waiting.give_up(patience, room) {
            if group.len() >= algorithm.smallest_group() {
                self.waiting.ready.push_back(group);
            } else {
                for member in &group {
                    skipped.add(&member.rollout.episode, SkipReason::Unfilled)?;
                }
            }
        }
        Ok(())
    }
}
