//! The loop of `sft`, which learns from finished conversations.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::saver::Saver;
use super::stoppable::Stoppable;
use super::{AgentTrainer, Summary, Validation};
use crate::backend::{Backend, BackendProvider};
use crate::config::TrainConfig;
use crate::dataset::{Purpose, TaskOrder, Transcripts};
use crate::disk::Disk;
use crate::metrics::Metrics;
use crate::objective::sft;
use crate::position::Position;
use crate::progress::{Phase, Progress};
use crate::rollout::Interrupted;
use crate::run_folder::{RunFolder, last_checkpoint};
use crate::saved_model::Resolved;
use crate::trackers::Trackers;

/// A supervised run that is ready for its next step.
pub(super) struct SupervisedRun {
    config: Arc<TrainConfig>,
    folder: Arc<RunFolder>,
    backend: Stoppable,
    disk: Arc<Disk>,
    progress: Arc<dyn Progress>,
    train: Transcripts,
    order: TaskOrder,
    val: Option<Transcripts>,
    saver: Saver,
    position: Position,
    summary: Summary,
}

impl AgentTrainer {
    pub(super) async fn prepare_supervised(
        &self,
        provider: &dyn BackendProvider,
        mut folder: RunFolder,
    ) -> Result<SupervisedRun> {
        let (checkpoint, saved) = last_checkpoint(&folder.path)?.unzip();
        let mut position = saved.unwrap_or_default();
        let source = self.config.data.train.as_deref();
        let source =
            source.context("no conversations are set: give --train-dataset, or `data.train`")?;
        let resolved = Resolved::for_training(&self.config, &folder).await?;
        let config = Arc::new(resolved.config.clone());
        provider.check(&config).await?;

        self.progress.phase(Phase::Loading, 0, 0);
        let tokenizer = resolved.tokenizer().await?;
        let train = Transcripts::open(source, Purpose::Training, &config, &tokenizer).await?;
        let val = match &config.data.val {
            Some(source) => {
                Some(Transcripts::open(source, Purpose::Validation, &config, &tokenizer).await?)
            }
            None => None,
        };
        position.source.move_to(train.fingerprint());

        let start = checkpoint.as_deref().or(config.model.start.as_deref());
        let mut opening = TrainConfig::clone(&config);
        opening.resume = checkpoint.is_some();
        let backend: Arc<dyn Backend> = provider.open(&opening, start).await?.into();
        let resumed_step = checkpoint.is_some().then_some(position.step);
        resolved.begin_run(&mut folder, resumed_step)?;
        folder.confirm_start();

        let folder = Arc::new(folder);
        let disk = Arc::new(Disk::new(config.training.disk_timeout_s, self.stop.clone()));
        Ok(SupervisedRun {
            saver: Saver::new(&folder, &backend, &config, &disk, position.step),
            order: TaskOrder::new(
                train.len(),
                config.data.shuffle.then_some(config.training.seed),
            ),
            summary: Summary {
                output: folder.path.clone(),
                step: position.step,
                ..Summary::default()
            },
            backend: Stoppable {
                backend,
                stop: self.stop.clone(),
            },
            progress: Arc::clone(&self.progress),
            config,
            folder,
            disk,
            train,
            val,
            position,
        })
    }
}

impl SupervisedRun {
    pub async fn train(mut self) -> Result<Summary> {
        let trackers = Trackers::start(&self.config, &self.folder);
        let outcome = self.steps().await;
        if self.config.training.lr == 0.0 {
            let verdict = "The weights did not change, since the learning rate is 0";
            self.summary.nothing_learned = Some(verdict.into());
        }
        let saved = self.saver.save_after(&outcome, &self.position).await;
        self.backend.backend.close().await;
        trackers.finish(&outcome).await;
        self.saver
            .conclude(outcome, saved, &self.position, self.summary)
    }

    async fn steps(&mut self) -> Result<()> {
        self.progress.steps(self.position.step, self.total_steps());
        if self.config.training.val_before_train && self.position.step == 0 {
            let mut metrics = Metrics::for_step(0);
            self.summary.first_validation = self.validate(&mut metrics).await?;
            self.log(&metrics).await?;
        }
        while self.position.step < self.total_steps() {
            ensure!(!self.backend.stop.is_cancelled(), Interrupted);
            let mut metrics = self.step().await?;
            let mut validated = Ok(None);
            if self.is_due(self.config.training.val_freq) {
                validated = self.validate(&mut metrics).await;
            }
            self.log(&metrics).await?;
            if let Some(validation) = validated? {
                self.summary.last_validation = Some(validation);
            }
            if self.saver.is_time(&self.position) || self.is_due(self.config.training.save_freq) {
                self.saver.save(&self.position).await?;
            }
        }
        Ok(())
    }

    async fn step(&mut self) -> Result<Metrics> {
        let started = Instant::now();
        let step = self.position.step + 1;
        let adam = self.config.training.adam(step, self.total_steps());
        let first = self.position.source.tasks_drawn;
        let count = self
            .config
            .data
            .train_batch_size
            .min(self.conversations_left());
        let mut rows = Vec::new();
        for draw in first..first + count {
            rows.extend(self.train.rows(self.order.row(draw))?);
        }

        self.progress.phase(Phase::Update, 0, 0);
        let mut metrics = Metrics::for_step(step);
        sft::train(&self.backend, rows, adam, &mut metrics).await?;
        // Every later step would be skipped too, since only a step can change the weights.
        ensure!(
            metrics.get("loss").is_some_and(f64::is_finite),
            "the loss of step {step} is not finite, so training has diverged; lower --lr"
        );
        self.position.step = step;
        self.position.source.tasks_drawn += count;
        self.summary.step = step;
        metrics.set("lr", adam.lr);
        metrics.set("time/step_s", started.elapsed().as_secs_f64());
        Ok(metrics)
    }

    fn conversations_left(&self) -> usize {
        if self.config.training.total_steps.is_some() {
            return usize::MAX;
        }
        let in_all_epochs = self.train.len() * self.config.training.total_epochs;
        in_all_epochs.saturating_sub(self.position.source.tasks_drawn)
    }

    fn total_steps(&self) -> usize {
        let steps_left = || {
            self.conversations_left()
                .div_ceil(self.config.data.train_batch_size)
        };
        self.config
            .training
            .total_steps
            .unwrap_or_else(|| self.position.step + steps_left())
    }

    /// Whether it is time for what happens every `interval` steps, and after the last.
    fn is_due(&self, interval: usize) -> bool {
        self.position.step == self.total_steps() || self.position.step.is_multiple_of(interval)
    }

    /// Returns `None` if the run has no validation data.
    async fn validate(&self, metrics: &mut Metrics) -> Result<Option<Validation>> {
        let Some(val) = &self.val else {
            return Ok(None);
        };
        let mut sum = 0.0;
        let mut tokens = 0;
        for batch in Vec::from_iter(0..val.len()).chunks(self.config.data.train_batch_size) {
            self.progress.phase(Phase::Validation, batch[0], val.len());
            let mut rows = Vec::new();
            for index in batch {
                rows.extend(val.rows(*index)?);
            }
            let losses = sft::token_losses(&self.backend, rows).await?;
            tokens += losses.len();
            sum += losses.iter().sum::<f64>();
        }
        let mut measured = Metrics::default();
        measured.set("val/loss", sum / tokens as f64);
        metrics.extend(&measured);
        Ok(Some(Validation {
            metrics: measured,
            examples: Vec::new(),
        }))
    }

    async fn log(&self, metrics: &Metrics) -> Result<()> {
        self.disk.write(|| self.folder.log_metrics(metrics)).await?;
        self.progress.logged(metrics);
        self.progress.steps(self.position.step, self.total_steps());
        Ok(())
    }
}
