//! A run's folder: its settings, logs and checkpoints.

mod checkpoints;
mod checksums;
mod claim;
mod logs;
mod start;
mod tensorboard;
mod view;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

pub(crate) use self::checkpoints::{check_weights, checkpoints_of, last_checkpoint, run_of};
pub use self::checksums::{Checksums, Purpose};
pub(crate) use self::logs::append;
pub(crate) use self::start::KeptFile;
pub use self::view::runs_to_view;
use crate::config::{ModelConfig, TrainConfig};

pub(crate) const FORMAT_VERSION: u32 = 1;
const MARKER: &str = "run.json";
const DATABASE: &str = "traces.db";
/// It holds the logs of the servers that a run starts, and the weights on their way to servers.
const INFERENCE: &str = "inference";
const SETTINGS: &str = "config.yaml";
/// It holds a copy of the adapter or remote checkpoint that the run started from.
const START: &str = "start";
/// The file in a checkpoint that says how far the run had come.
const STATE_FILE: &str = "trainer_state.json";

/// The field that every versioned file has.
#[derive(Deserialize)]
struct Versioned {
    format_version: u32,
}

/// A later release wrote the file, which therefore is not damaged.
#[derive(Debug, thiserror::Error)]
#[error(
    "its format version is {0} and this release reads up to {FORMAT_VERSION}; \
     use a newer rllm-train"
)]
struct NewerFormat(u32);

pub(crate) struct RunFolder {
    pub path: PathBuf,
    /// Tells this run from others at a gateway, also after a resume.
    pub id: String,
    /// The TensorBoard event file.
    events: PathBuf,
    /// The lock on [`MARKER`], which keeps a second trainer out.
    lock: Option<File>,
    /// Whether the folder holds only the files of a start that may still fail.
    is_provisional: bool,
}

impl RunFolder {
    /// Refuses a resume with other `model` settings. An adapter would load onto any model of the
    /// same shape, at any scale, and mean something else there.
    pub fn check_same_model(&self, config: &TrainConfig) -> Result<()> {
        let Some(saved) = self.saved_model_settings() else {
            return Ok(());
        };
        let now = &config.model;
        ensure!(
            saved.lora_rank == now.lora_rank
                && saved.lora_alpha == now.lora_alpha
                && is_same_model(&saved.name, &now.name),
            "a resumed run must keep the `model` settings that are in {}",
            self.path.join(SETTINGS).display()
        );
        Ok(())
    }

    pub fn saved_model_settings(&self) -> Option<ModelConfig> {
        let settings = rllm_common::settings::read_yaml(&self.path.join(SETTINGS)).ok()?;
        serde_json::from_value(settings.get("model")?.clone()).ok()
    }

    /// Takes a weight version above `used`, and above all that this run has had at any gateway.
    pub fn next_weight_version(&self, used: Option<i64>) -> Result<i64> {
        let path = self.path.join("weight_version");
        let last: Option<i64> = fs::read_to_string(&path)
            .unwrap_or_default()
            .trim()
            .parse()
            .ok();
        let version = match used.max(last) {
            Some(highest) => highest.saturating_add(1),
            None => 0,
        };
        replace_file(&path, &version.to_string())
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(version)
    }

    pub fn inference(&self) -> PathBuf {
        self.path.join(INFERENCE)
    }

    pub fn database(&self) -> PathBuf {
        self.path.join(DATABASE)
    }
}

/// Returns the settings file of the run that `model` is, or is a checkpoint of.
pub fn settings_of_run(model: &Path) -> Option<PathBuf> {
    let run = run_of(model).unwrap_or(model);
    holds_run(run).then(|| run.join(SETTINGS))
}

/// Whether `folder` is a run's.
pub(crate) fn holds_run(folder: &Path) -> bool {
    folder.join(MARKER).is_file()
}

/// TensorBoard names a run after the folders above its event file, so those are the project's
/// and the experiment's names.
fn events_file(folder: &Path, config: &TrainConfig) -> PathBuf {
    let experiment = match &config.experiment {
        Some(name) => Path::new(name),
        None => Path::new(folder.file_name().unwrap_or(OsStr::new("run"))),
    };
    let mut path = folder.join("tensorboard");
    for part in Path::new(&config.project)
        .components()
        .chain(experiment.components())
    {
        // A `..` or a root would lead out of the run's folder.
        if let Component::Normal(name) = part {
            path.push(name);
        }
    }
    path.join("events.out.tfevents.0.rllm")
}

/// Each name is a hub name or a folder. A folder may have been moved, or be spelt another way.
fn is_same_model(saved: &str, now: &str) -> bool {
    let was_moved = Path::new(now).is_dir() && !Path::new(saved).exists();
    if saved == now || was_moved {
        return true;
    }
    match (fs::canonicalize(saved), fs::canonicalize(now)) {
        (Ok(saved), Ok(now)) => saved == now,
        _ => false,
    }
}

/// Writes under another name first, so that a crash leaves either the old text or the new.
fn replace_file(path: &Path, text: &str) -> std::io::Result<()> {
    let staged = path.with_added_extension("partial");
    if let Err(error) = fs::write(&staged, text) {
        let _ = fs::remove_file(staged);
        return Err(error);
    }
    fs::rename(staged, path)
}

/// Returns the entries of `folder` that are named with a number between `prefix` and `suffix`,
/// each with its number, in rising order.
fn numbered(folder: &Path, prefix: &str, suffix: &str) -> Result<Vec<(usize, PathBuf)>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let mut found = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        if let Some(number) = number_between(&entry.file_name(), prefix, suffix) {
            found.push((number, entry.path()));
        }
    }
    found.sort();
    Ok(found)
}

fn number_between(name: &OsStr, prefix: &str, suffix: &str) -> Option<usize> {
    let digits = name.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?;
    digits.parse().ok()
}

/// Reads a JSON file, unless a later release wrote it.
pub(crate) fn read_versioned<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || {
        let text = fs::read(path)?;
        let Versioned { format_version } = serde_json::from_slice(&text)?;
        ensure!(
            format_version <= FORMAT_VERSION,
            NewerFormat(format_version)
        );
        Ok(serde_json::from_slice(&text)?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
