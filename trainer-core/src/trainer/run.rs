//! The training loop.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Summary;
use super::host::Host;
use super::learning::LearningWatch;
use super::saver::Saver;
use super::stoppable::Stoppable;
use super::validation::{self, Validation};
use crate::backend::{Adam, Backend};
use crate::config::TrainConfig;
use crate::dataset::Dataset;
use crate::episode::Episode;
use crate::inference::{Inference, check_logprob_kind};
use crate::metrics::{Metrics, mean};
use crate::objective::rl::{self, GapLimit};
use crate::position::Position;
use crate::progress::Phase;
use crate::rollout::{Rollout, Runner, count_outcomes};
use crate::run_folder::RunFolder;
use crate::source::{Skipped, Source, StepRollouts};
use crate::teacher::Teacher;
use crate::trackers::Trackers;

/// A training run that is ready for its next step.
pub(super) struct Run {
    pub config: Arc<TrainConfig>,
    pub folder: Arc<RunFolder>,
    pub backend: Arc<dyn Backend>,
    pub teacher: Option<Teacher>,
    pub inference: Inference,
    pub host: Host,
    pub runner: Arc<Runner>,
    pub source: Source,
    pub val: Option<Dataset>,
    pub saver: Saver,
    pub position: Position,
    pub summary: Summary,
    pub learning: LearningWatch,
}

/// A step whose update is in the weights.
struct FinishedStep {
    metrics: Metrics,
    version: i64,
    /// Whether its episodes were logged, and those weights reached the sampler.
    published: Result<()>,
}

/// How long the parts of a step took.
struct Timings {
    started: Instant,
    rollout: Duration,
    update: Duration,
    publish: Duration,
}

impl Run {
    pub async fn train(mut self) -> Result<Summary> {
        let trackers = Trackers::start(&self.config, &self.folder);
        let outcome = self.steps().await;

        // Agents may be slow to end, so the save does not wait for them.
        let saving = self.saver.save_after(&outcome, &self.position);
        let ((), saved) = tokio::join!(biased; self.source.shut_down(), saving);

        self.runner.tasks.wait_for_teardown().await;
        self.host.close(outcome.is_ok()).await;
        self.inference.close().await;
        self.backend.close().await;
        if let Some(teacher) = &self.teacher {
            teacher.close().await;
        }
        trackers.finish(&outcome).await;
        self.summary.nothing_learned = self.learning.verdict();
        self.saver
            .conclude(outcome, saved, &self.position, self.summary)
    }

    async fn steps(&mut self) -> Result<()> {
        let version = self.next_version().await?;
        self.publish(version).await?;
        self.announce(version).await?;
        if self.config.training.val_before_train && self.position.step == 0 {
            let mut metrics = Metrics::for_step(0);
            self.summary.first_validation = self.validate(&mut metrics).await?;
            self.log(&metrics).await?;
        }

        while self.position.step < self.total_steps() {
            let finished = self.step(self.position.step + 1).await?;
            self.after_step(finished).await?;
        }

        // A resume may have no step left to take, while its last validation was cut short.
        if self.summary.last_validation.is_none() {
            self.summary.last_validation = self.validate(&mut Metrics::default()).await?;
        }
        Ok(())
    }

    fn total_steps(&self) -> usize {
        self.source.total_steps(self.position.step)
    }

    /// Collects a batch of rollouts, trains on it, and publishes the new weights.
    #[tracing::instrument(level = "debug", skip(self))]
    async fn step(&mut self, step: usize) -> Result<FinishedStep> {
        let adam = self.config.training.adam(step, self.total_steps());

        let started = Instant::now();
        let mut skipped = Skipped::new(self.folder.skipped_file(step));
        let mut batch = self.collect_rollouts(step, &mut skipped).await?;
        // This comes before the update, so that a finished step never depends on the gateway.
        let version = self.next_version().await?;
        let rollout_time = started.elapsed();

        self.runner.progress.phase(Phase::Update, 0, 0);
        let pause = self.runner.updates.begin();
        let update_metrics = self.update(&mut batch.kept, adam).await?;
        drop(pause);
        let update_time = started.elapsed() - rollout_time;

        let episodes: Vec<&Episode> = batch.all().map(|rollout| &rollout.episode).collect();
        let staleness = self.mean_staleness(&batch.kept);
        self.position.step = step;
        self.summary.step = step;
        self.source.record(&mut self.position.source);
        let logged = self.log_episodes(&format!("step-{step}"), &episodes).await;

        let publishing = Instant::now();
        let published = match logged {
            Ok(()) => self.publish(version).await,
            Err(error) => Err(error),
        };
        let timings = Timings {
            started,
            rollout: rollout_time,
            update: update_time,
            publish: publishing.elapsed(),
        };

        let rollouts: Vec<&Rollout> = batch.all().collect();
        self.learning
            .observe(step, &rollouts, &update_metrics, &self.config);
        if step == 1 {
            warn_of_unknown_names(&self.config, &episodes);
        }

        let mut metrics = Metrics::for_step(step);
        metrics.add_episodes(&episodes);
        count_outcomes(batch.all(), "episodes", &mut metrics);
        let retries: usize = batch.all().map(|rollout| rollout.retries).sum();
        metrics.set("episodes/retries", retries);
        metrics.set("episodes/filtered", batch.filtered.len());
        skipped.report(episodes.len(), &mut metrics);
        metrics.extend(&update_metrics);
        metrics.set("staleness/mean", staleness);
        metrics.set("lr", adam.lr);
        self.source.report(&mut metrics);
        metrics.set("weight_version", version);
        timings.report(&mut metrics);
        self.inference.report(&mut metrics);
        if self.config.only_distills() {
            metrics.remove_rewards();
        }
        Ok(FinishedStep {
            metrics,
            version,
            published,
        })
    }

    /// Trains on the rollouts, and returns the update's figures.
    async fn update(&mut self, rollouts: &mut [Rollout], adam: Adam) -> Result<Metrics> {
        // After the first of several minibatches, the weights are those of no finished step.
        if self.config.algorithm.minibatches > 1 && self.backend.can_abandon_backward() {
            self.saver.stage(&self.position).await?;
        }
        let backend = self.stoppable();
        let mut metrics = Metrics::default();
        let gap_limit = self.gap_limit(rollouts);
        rl::train(
            &backend,
            self.teacher.as_ref(),
            rollouts,
            &self.config,
            adam,
            gap_limit,
            &mut metrics,
        )
        .await?;
        self.saver.unstage();
        Ok(metrics)
    }

    fn stoppable(&self) -> Stoppable {
        Stoppable {
            backend: Arc::clone(&self.backend),
            stop: self.runner.stop.clone(),
        }
    }

    async fn collect_rollouts(
        &mut self,
        step: usize,
        skipped: &mut Skipped,
    ) -> Result<StepRollouts> {
        let lineage = &self.position.lineage;
        let collecting = self.source.next_batch(&self.runner, step, lineage, skipped);
        let collecting = self.inference.while_serving(collecting);
        let collecting = self.host.while_serving(collecting);
        let batch = self
            .saver
            .saving_when_due(&self.position, collecting)
            .await?;
        if self.config.algorithm.max_staleness == 0 {
            // What was sampled from now on could not be trained on.
            self.host.hold();
        }
        let flushing = skipped.flush(&self.runner.disk);
        self.runner.unless_stopped(flushing).await?;
        Ok(batch)
    }

    fn gap_limit(&self, rollouts: &[Rollout]) -> Option<GapLimit> {
        let when_fresh = self.config.algorithm.max_logprob_gap?;
        let versions = rollouts.iter().flat_map(|rollout| &rollout.versions);
        let staleness = self.position.lineage.staleness(versions.copied());
        Some(GapLimit {
            when_fresh,
            staleness: staleness.unwrap_or(self.config.algorithm.max_staleness),
        })
    }

    fn mean_staleness(&self, rollouts: &[Rollout]) -> Option<f64> {
        let lineage = &self.position.lineage;
        let staleness = rollouts
            .iter()
            .filter_map(|rollout| lineage.staleness(rollout.versions.iter().copied()));
        mean(staleness.map(|steps| steps as f64))
    }

    /// Validates and saves if either is due. The step's figures are logged whatever fails.
    async fn after_step(&mut self, finished: FinishedStep) -> Result<()> {
        let mut metrics = finished.metrics;
        if let Err(error) = finished.published {
            self.log(&metrics).await?;
            return Err(error);
        }

        let validated = if self.is_due(self.config.training.val_freq) {
            self.validate(&mut metrics).await
        } else {
            Ok(None)
        };
        self.log(&metrics).await?;
        if let Some(validation) = validated? {
            self.summary.last_validation = Some(validation);
        }

        if self.saver.is_time(&self.position) || self.is_due(self.config.training.save_freq) {
            self.saver.save(&self.position).await?;
        }
        self.announce(finished.version).await
    }

    /// Whether it is time for what happens every `interval` steps, and after the last.
    fn is_due(&self, interval: usize) -> bool {
        let step = self.position.step;
        step == self.total_steps() || step.is_multiple_of(interval)
    }

    /// No version is used again after a resume that goes back, or by another run at the gateway.
    async fn next_version(&self) -> Result<i64> {
        let asking = self.runner.gateway.weight_version();
        let at_gateway = self.runner.unless_stopped(asking).await?;
        let used = at_gateway.max(self.position.lineage.latest());
        let writing = self
            .runner
            .disk
            .write(|| self.folder.next_weight_version(used));
        self.runner.unless_stopped(writing).await
    }

    /// Makes the current weights the ones that answer calls, as `version`.
    async fn publish(&mut self, version: i64) -> Result<()> {
        self.position.lineage.add(version, self.position.step);
        let publish = || self.inference.publish(&*self.backend, version);
        let publishing = self.runner.disk.retry(publish);
        let sampler = self.runner.unless_stopped(publishing).await?;
        check_logprob_kind(sampler.logprob_kind(), &self.config)?;
        self.host.serve(&self.config, sampler).await
    }

    /// Tells the gateway of a version once it is served. Replies name their own, so none waits.
    async fn announce(&self, version: i64) -> Result<()> {
        let tell = || self.runner.gateway.set_weight_version(version);
        let telling = self.runner.disk.retry(tell);
        self.runner.unless_stopped(telling).await
    }

    /// Returns `None` if the run has no validation tasks.
    async fn validate(&mut self, metrics: &mut Metrics) -> Result<Option<Validation>> {
        let Some(tasks) = &self.val else {
            return Ok(None);
        };
        let step = self.position.step;
        let rolling_out = validation::roll_out(&self.runner, tasks, step);
        // A stop must reach the save without waiting for these agents to end.
        let rolling_out = self.runner.unless_stopped(rolling_out);
        let rolling_out = self.inference.while_serving(rolling_out);
        let mut episodes = self.host.while_serving(rolling_out).await?;

        let name = format!("val-step-{step}");
        self.log_episodes(&name, &episodes.all()).await?;
        let mut validation = episodes.measure();
        if let Some(teacher) = &self.teacher
            && self.config.validates_as_it_trains()
        {
            let scoring = rl::divergence(teacher, &mut episodes.rollouts);
            let divergence = self.runner.unless_stopped(scoring).await?;
            validation.metrics.set("val/teacher_kl", divergence);
        }
        if self.config.only_distills() {
            validation.metrics.remove_rewards();
        }
        metrics.extend(&validation.metrics);
        Ok(Some(validation))
    }

    async fn log_episodes(&self, name: &str, episodes: &[&Episode]) -> Result<()> {
        let write = || self.folder.log_episodes(name, episodes);
        self.runner.disk.write(write).await
    }

    async fn log(&self, metrics: &Metrics) -> Result<()> {
        let write = || self.folder.log_metrics(metrics);
        self.runner.disk.write(write).await?;
        let progress = &self.runner.progress;
        progress.logged(metrics);
        progress.steps(self.position.step, self.total_steps());
        Ok(())
    }
}

impl Timings {
    fn report(&self, metrics: &mut Metrics) {
        metrics.set("time/rollout_s", self.rollout.as_secs_f64());
        metrics.set("time/update_s", self.update.as_secs_f64());
        metrics.set("time/publish_s", self.publish.as_secs_f64());
        metrics.set("time/step_s", self.started.elapsed().as_secs_f64());
    }
}

/// A trajectory's name that is misspelt in the settings would otherwise have no effect, silently.
fn warn_of_unknown_names(config: &TrainConfig, first_episodes: &[&Episode]) {
    let algorithm = &config.algorithm;
    for name in algorithm
        .estimators
        .keys()
        .chain(&algorithm.untrained_names)
    {
        let mut trajectories = first_episodes
            .iter()
            .flat_map(|episode| &episode.trajectories);
        if !trajectories.any(|trajectory| trajectory.name == *name) {
            tracing::warn!(
                "the `algorithm` settings name a trajectory {name:?}, \
                 which no episode of step 1 has"
            );
        }
    }
}
