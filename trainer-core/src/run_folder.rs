//! A run's folder: its settings, logs and checkpoints.

mod checkpoints;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub(crate) use self::checkpoints::Position;
use crate::config::TrainConfig;
use crate::episode::Episode;
use crate::metrics::Metrics;

const FORMAT_VERSION: u32 = 1;
const MARKER: &str = "run.json";
const SETTINGS: &str = "config.yaml";

#[derive(Serialize, Deserialize)]
struct Versioned {
    format_version: u32,
}

pub(crate) struct RunFolder {
    pub path: PathBuf,
    /// Keeps a second trainer out.
    lock: Option<File>,
}

impl TrainConfig {
    fn folder(&self) -> PathBuf {
        let experiment = self.experiment.clone().unwrap_or_else(|| rllm_gateway::internal::local_time("%Y%m%d-%H%M%S"));
        self.output.clone().unwrap_or_else(|| Path::new("runs").join(&self.project).join(experiment))
    }

    /// The settings of the run that is in this one's folder, if there is one.
    #[doc(hidden)]
    pub fn saved_settings(&self) -> Option<PathBuf> {
        Some(self.folder().join(SETTINGS)).filter(|path| path.is_file() && path.with_file_name(MARKER).is_file())
    }
}

impl RunFolder {
    /// Checks that the run may use its folder, and changes nothing in it.
    pub fn claim(config: &TrainConfig) -> Result<Self> {
        let mut folder = Self { path: config.folder(), lock: None };
        let is_empty = match folder.path.read_dir() {
            Ok(mut entries) => entries.next().is_none(),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => true,
            Err(error) => bail!("cannot use {} as the run's folder: {error}", folder.path.display()),
        };
        let (shown, is_run) = (folder.path.display(), folder.path.join(MARKER).is_file());
        match (config.resume, is_run) {
            (true, true) => folder.lock()?,
            (true, false) => bail!("there is no run to resume in {shown}; name its folder with --output"),
            (false, true) => bail!("{shown} holds a run; add --resume to go on with it, or choose another --output"),
            (false, false) => ensure!(is_empty, "{shown} is not empty; choose another --output"),
        }
        Ok(folder)
    }

    fn lock(&mut self) -> Result<()> {
        let marker = self.path.join(MARKER);
        read_versioned::<Versioned>(&marker)?;
        let file = File::open(marker)?;
        ensure!(file.try_lock().is_ok(), "another trainer is using {}", self.path.display());
        self.lock = Some(file);
        Ok(())
    }

    /// Makes the folder, or takes a resumed one back to `step`.
    pub fn start(&mut self, config: &TrainConfig, step: Option<usize>) -> Result<()> {
        let shown = self.path.display().to_string();
        let mut start = || {
            fs::create_dir_all(self.path.join("episodes"))?;
            if self.lock.is_none() {
                let marker = File::create_new(self.path.join(MARKER))?;
                serde_json::to_writer(marker, &Versioned { format_version: FORMAT_VERSION })?;
                self.lock()?;
            }
            let staged = self.path.join("config.yaml.partial");
            fs::write(&staged, config.to_yaml()?)?;
            fs::rename(staged, self.path.join(SETTINGS))?;
            self.trim_logs(step)
        };
        start().with_context(|| format!("cannot write to the run's folder {shown}"))
    }

    /// Keeps the logs up to `step`, or none.
    fn trim_logs(&self, step: Option<usize>) -> Result<()> {
        let is_kept = |logged: usize| step.is_some_and(|step| logged <= step);
        let metrics = File::options().read(true).append(true).create(true).open(self.path.join("metrics.jsonl"))?;
        let mut kept_bytes = 0;
        for line in BufReader::new(&metrics).split(b'\n') {
            let line = line?;
            // A crash can leave half a line.
            let logged = serde_json::from_slice::<serde_json::Value>(&line).ok().and_then(|it| it["step"].as_u64());
            if !logged.is_some_and(|logged| is_kept(logged as usize)) {
                break;
            }
            kept_bytes += line.len() as u64 + 1;
        }
        metrics.set_len(kept_bytes)?;
        for prefix in ["step-", "val-step-"] {
            let mut later = numbered(&self.path.join("episodes"), prefix, ".jsonl")?.into_iter();
            later.try_for_each(|(logged, path)| if is_kept(logged) { Ok(()) } else { fs::remove_file(path) })?;
        }
        Ok(())
    }

    pub fn database(&self) -> PathBuf {
        self.path.join("traces.db")
    }

    pub fn log_metrics(&self, metrics: &Metrics) -> Result<()> {
        let path = self.path.join("metrics.jsonl");
        let line = serde_json::to_string(metrics)? + "\n";
        let written = File::options().append(true).open(&path).and_then(|mut file| file.write_all(line.as_bytes()));
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// `name` is `step-N` or `val-step-N`.
    pub fn log_episodes(&self, name: &str, episodes: &[&Episode]) -> Result<()> {
        let path = self.path.join("episodes").join(format!("{name}.jsonl"));
        let write = || {
            let mut file = BufWriter::new(File::create(&path)?);
            for episode in episodes {
                serde_json::to_writer(&mut file, episode)?;
                file.write_all(b"\n")?;
            }
            file.flush()
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// The entries of `folder` that are named with a number between `prefix` and `suffix`, in its order.
fn numbered(folder: &Path, prefix: &str, suffix: &str) -> Result<Vec<(usize, PathBuf)>> {
    let mut found = Vec::new();
    for entry in folder.is_dir().then(|| folder.read_dir()).transpose()?.into_iter().flatten() {
        let entry = entry?;
        let name = entry.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok());
        found.extend(number.map(|number| (number, entry.path())));
    }
    found.sort();
    Ok(found)
}

/// Reads a JSON file, unless a later release wrote it.
fn read_versioned<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || {
        let text = fs::read(path)?;
        let Versioned { format_version } = serde_json::from_slice(&text)?;
        ensure!(
            format_version <= FORMAT_VERSION,
            "its format version is {format_version} and this release reads up to {FORMAT_VERSION}; use a newer rllm-train"
        );
        Ok(serde_json::from_slice(&text)?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
