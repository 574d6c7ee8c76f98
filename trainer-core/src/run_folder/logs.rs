//! Writes a run's metrics and episodes, and cuts them back to the step that a resume starts from.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use super::checkpoints::sync;
use super::{RunFolder, checkpoints_of, numbered, tensorboard};
use crate::episode::Episode;
use crate::metrics::Metrics;

/// The name of each file in `episodes/` is one of these, followed by a step.
pub(super) const LOG_PREFIXES: [&str; 3] = ["step-", "val-step-", "skipped-step-"];

impl RunFolder {
    pub fn metrics_file(&self) -> PathBuf {
        self.path.join("metrics.jsonl")
    }

    /// Keeps the logs up to `step`, or none. The event file is written afresh from what is kept.
    pub(super) fn trim_logs(&self, step: Option<usize>) -> Result<()> {
        let is_kept = |logged: usize| step.is_some_and(|step| logged <= step);
        let metrics = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(self.metrics_file())?;
        let mut kept_bytes = 0;
        let mut events = tensorboard::header();
        for line in BufReader::new(&metrics).split(b'\n') {
            let line = line?;
            // A crash can leave half a line.
            let values: Value = serde_json::from_slice(&line).unwrap_or_default();
            let logged = values["step"].as_u64();
            if !logged.is_some_and(|logged| is_kept(logged as usize)) {
                break;
            }
            kept_bytes += line.len() as u64 + 1;
            events.extend(tensorboard::event(&values));
        }
        metrics.set_len(kept_bytes)?;
        fs::create_dir_all(self.events.parent().unwrap_or(&self.path))?;
        fs::write(&self.events, events)?;

        for prefix in LOG_PREFIXES {
            for (logged, path) in numbered(&self.path.join("episodes"), prefix, ".jsonl")? {
                if !is_kept(logged) {
                    fs::remove_file(path)?;
                }
            }
        }
        Ok(())
    }

    /// Flushes to the disk the logs of the steps since the last checkpoint, up to `step`.
    pub(super) fn sync_logs(&self, step: usize) -> Result<()> {
        let saved = checkpoints_of(&self.path)?
            .pop()
            .map_or(0, |(step, _)| step);
        let mut paths = Vec::new();
        for unsaved in saved + 1..=step {
            paths.push(self.episodes_file(&format!("step-{unsaved}")));
            paths.push(self.skipped_file(unsaved));
        }
        paths.push(self.metrics_file());

        for path in paths {
            if path.exists() {
                sync(&path)?;
            }
        }
        Ok(())
    }

    fn episodes_file(&self, name: &str) -> PathBuf {
        self.path.join("episodes").join(format!("{name}.jsonl"))
    }

    /// Returns the path of the log of the sessions that `step` skipped.
    pub fn skipped_file(&self, step: usize) -> PathBuf {
        self.episodes_file(&format!("skipped-step-{step}"))
    }

    /// Adds a line to `metrics.jsonl`, and the same values to the TensorBoard file, or neither.
    pub fn log_metrics(&self, metrics: &Metrics) -> Result<()> {
        let mut values = serde_json::to_value(metrics)?;
        values["timestamp"] = rllm_common::clock::unix_now().into();
        let events_length = self.events.metadata().map_or(0, |file| file.len());
        append(&self.events, &tensorboard::event(&values))?;
        let logged = append(&self.metrics_file(), format!("{values}\n").as_bytes());
        if logged.is_err() {
            File::options()
                .write(true)
                .open(&self.events)?
                .set_len(events_length)?;
        }
        logged
    }

    /// Writes a log of episodes, whose `name` is `step-N` or `val-step-N`.
    pub fn log_episodes(&self, name: &str, episodes: &[&Episode]) -> Result<()> {
        let path = self.episodes_file(name);
        let written = write_episodes(&path, episodes);
        if written.is_err() {
            // Half a log would pass for a whole one.
            let _ = fs::remove_file(&path);
        }
        written.with_context(|| format!("cannot write {}", path.display()))
    }
}

fn write_episodes(path: &Path, episodes: &[&Episode]) -> std::io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    for episode in episodes {
        serde_json::to_writer(&mut file, episode)?;
        file.write_all(b"\n")?;
    }
    file.flush()
}

/// Adds all of `bytes`, or none, to the end of a file, which is made if it is missing.
pub(crate) fn append(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let mut file = File::options().append(true).create(true).open(path)?;
        let length = file.metadata()?.len();
        let written = file.write_all(bytes);
        if written.is_err() {
            file.set_len(length)?;
        }
        written
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
