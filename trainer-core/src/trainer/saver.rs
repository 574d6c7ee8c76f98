//! Keeps track of which steps are saved, and saves through a disk that is full for a while.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::Instant;

use super::{Summary, is_interruption};
use crate::backend::Backend;
use crate::config::TrainConfig;
use crate::disk::{Disk, is_full};
use crate::position::Position;
use crate::run_folder::RunFolder;
use crate::update::HalfApplied;

pub(super) struct Saver {
    folder: Arc<RunFolder>,
    backend: Arc<dyn Backend>,
    config: Arc<TrainConfig>,
    disk: Arc<Disk>,
    /// The step of the latest checkpoint, or 0.
    saved_step: usize,
    /// The time of the latest checkpoint, or of the start.
    saved_at: Instant,
    /// Whether the last finished step is written, and only needs to be committed.
    is_staged: bool,
}

impl Saver {
    pub fn new(
        folder: &Arc<RunFolder>,
        backend: &Arc<dyn Backend>,
        config: &Arc<TrainConfig>,
        disk: &Arc<Disk>,
        saved_step: usize,
    ) -> Self {
        Self {
            folder: Arc::clone(folder),
            backend: Arc::clone(backend),
            config: Arc::clone(config),
            disk: Arc::clone(disk),
            saved_step,
            saved_at: Instant::now(),
            is_staged: false,
        }
    }

    fn latest(&self) -> Option<PathBuf> {
        (self.saved_step > 0).then(|| self.folder.checkpoint(self.saved_step))
    }

    fn is_behind(&self, position: &Position) -> bool {
        self.saved_step < position.step
    }

    /// Returns the time at which `training.save_interval_s` asks for a save, if it does.
    fn due_time(&self, position: &Position) -> Option<Instant> {
        let interval = Duration::from_secs_f64(self.config.training.save_interval_s?);
        self.is_behind(position).then(|| self.saved_at + interval)
    }

    pub fn is_time(&self, position: &Position) -> bool {
        self.due_time(position)
            .is_some_and(|time| time <= Instant::now())
    }

    /// Keeps the finished steps whatever ended the run, unless the weights are part-updated and were
    /// not staged before.
    pub async fn save_after(&mut self, outcome: &Result<()>, position: &Position) -> Result<()> {
        let is_half_applied = outcome
            .as_ref()
            .is_err_and(|error| error.is::<HalfApplied>());
        let mut saved = Ok(());
        if !is_half_applied || self.is_staged {
            saved = self.save(position).await;
        }
        self.unstage();
        saved
    }

    /// Makes a run's result of how its steps and its last save went.
    pub fn conclude(
        &self,
        outcome: Result<()>,
        saved: Result<()>,
        position: &Position,
        mut summary: Summary,
    ) -> Result<Summary> {
        summary.interrupted = outcome.as_ref().is_err_and(is_interruption);
        summary.checkpoint = self.latest();
        let ended = match outcome {
            Err(error) if !summary.interrupted => {
                if let Err(unsaved) = saved {
                    tracing::warn!("{unsaved:#}");
                }
                Err(error)
            }
            _ => saved,
        };
        match ended {
            Err(error) if is_full(&error) || self.is_behind(position) => {
                Err(error.context(self.describe_resume(position)))
            }
            Err(error) => Err(error),
            Ok(()) => Ok(summary),
        }
    }

    /// Does `work`, which must leave the weights as they are, and saves if the time for it comes.
    pub async fn saving_when_due<T>(
        &mut self,
        position: &Position,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut work = std::pin::pin!(work);
        if let Some(due) = self.due_time(position) {
            match tokio::time::timeout_at(due, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) => self.save(position).await?,
            }
        }
        work.await
    }

    /// Writes the last finished step aside, so that it can be saved after the weights have moved.
    pub async fn stage(&mut self, position: &Position) -> Result<()> {
        if self.is_behind(position) && !self.is_staged {
            let staging = || self.folder.stage(&*self.backend, position);
            let staged = self.disk.retry(staging).await;
            staged.with_context(|| self.cannot_save(position))?;
            self.is_staged = true;
        }
        Ok(())
    }

    /// Deletes what was staged. If that fails, the next save tries again and reports it.
    pub fn unstage(&mut self) {
        if self.is_staged {
            self.is_staged = false;
            let _ = self.folder.clear_staged();
        }
    }

    /// Saves the last finished step, unless it is saved, and deletes the checkpoints not to keep.
    pub async fn save(&mut self, position: &Position) -> Result<()> {
        if !self.is_behind(position) {
            return Ok(());
        }
        self.stage(position).await?;
        let disk = &self.disk;
        let committed = disk.write(|| self.folder.commit(position.step)).await;
        committed.with_context(|| self.cannot_save(position))?;
        self.is_staged = false;
        self.saved_step = position.step;
        self.saved_at = Instant::now();

        let keep = self.config.training.keep_checkpoints;
        let pruning = || {
            self.folder
                .prune(&*self.backend, keep.unwrap_or(usize::MAX))
        };
        let pruned = disk.retry(pruning).await;
        pruned.context("cannot delete the old checkpoints")
    }

    fn cannot_save(&self, position: &Position) -> String {
        let path = self.folder.checkpoint(position.step);
        format!("cannot save the checkpoint {}", path.display())
    }

    /// Says what a run that ends at `position` has lost, and where it will go on.
    fn describe_resume(&self, position: &Position) -> String {
        let lost = match position.step - self.saved_step {
            0 => "no finished step is lost".into(),
            1 => format!("step {} is not saved", position.step),
            _ => format!(
                "steps {} to {} are not saved",
                self.saved_step + 1,
                position.step
            ),
        };
        match self.saved_step {
            0 => format!("{lost}, and with no checkpoint --resume will start from step 0"),
            step => format!("{lost}, and --resume will start from the checkpoint of step {step}"),
        }
    }
}
