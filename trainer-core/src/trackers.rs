//! Sends a run's metrics to W&B and MLflow as they are logged.
//!
//! Each tracker follows `metrics.jsonl` in a task of its own, so one that is down holds nothing up,
//! and gets what it has missed once it is back, or after a resume.

mod mlflow;
mod wandb;

use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde_json::{Map, Value};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::mlflow::Mlflow;
use self::wandb::Wandb;
use crate::config::{Logger, TrainConfig};
use crate::rollout::Interrupted;
use crate::run_folder::RunFolder;

const INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A run that has ended waits this long for its trackers.
const LAST_CHANCE: Duration = Duration::from_secs(30);

/// One line of `metrics.jsonl`.
type Line = Map<String, Value>;

/// How a run ended.
#[derive(Clone, Copy)]
enum Ending {
    Finished,
    Interrupted,
    Failed,
}

/// What a tracker files a run under.
#[derive(Clone)]
struct RunInfo {
    /// It stays the same after a resume.
    id: String,
    project: String,
    name: String,
    folder: PathBuf,
    settings: Value,
}

#[async_trait]
trait Tracker: Send {
    async fn send(&mut self, line: &Line) -> Result<()>;

    async fn end(&mut self, ending: Ending) -> Result<()>;
}

pub(crate) struct Trackers {
    followers: JoinSet<()>,
    ending: watch::Sender<Option<Ending>>,
}

/// Refuses a tracker that could never work, unlike one that is only down.
pub(crate) async fn check(config: &TrainConfig) -> Result<()> {
    if config.logger.contains(&Logger::Mlflow) {
        mlflow::server_url()?;
    }
    if config.logger.contains(&Logger::Wandb) {
        wandb::check(&config.python.program).await?;
    }
    Ok(())
}

impl Trackers {
    pub fn start(config: &TrainConfig, folder: &RunFolder) -> Self {
        let folder_name = folder
            .path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        let run = RunInfo {
            id: folder.id.clone(),
            project: config.project.clone(),
            name: config.experiment.clone().unwrap_or(folder_name.into()),
            folder: folder.path.clone(),
            settings: config.without_secrets(),
        };

        let mut trackers = Self {
            followers: JoinSet::new(),
            ending: watch::Sender::new(None),
        };
        if config.logger.contains(&Logger::Mlflow) {
            trackers.follow("mlflow", Box::new(Mlflow::new(run.clone())), folder);
        }
        if config.logger.contains(&Logger::Wandb) {
            trackers.follow(
                "wandb",
                Box::new(Wandb::new(run, &config.python.program)),
                folder,
            );
        }
        trackers
    }

    fn follow(&mut self, name: &'static str, tracker: Box<dyn Tracker>, folder: &RunFolder) {
        let follower = Follower {
            name,
            tracker,
            metrics: folder.metrics_file(),
            offset: 0,
            mark: folder.path.join(format!("sent_to_{name}")),
        };
        self.followers.spawn(follower.run(self.ending.subscribe()));
    }

    /// Gives the trackers a last chance to catch up, and tells them how the run ended.
    pub async fn finish<T>(self, outcome: &Result<T>) {
        self.ending.send_replace(Some(match outcome {
            Ok(_) => Ending::Finished,
            Err(error) if error.is::<Interrupted>() => Ending::Interrupted,
            Err(_) => Ending::Failed,
        }));
        if tokio::time::timeout(LAST_CHANCE, self.followers.join_all())
            .await
            .is_err()
        {
            tracing::warn!(
                "a tracker has not taken the last metrics, which a resumed training run sends"
            );
        }
    }
}

struct Follower {
    name: &'static str,
    tracker: Box<dyn Tracker>,
    metrics: PathBuf,
    /// How far that file has been read.
    offset: u64,
    /// The file with the time of the last line that was sent. A resume may have cut later lines.
    mark: PathBuf,
}

impl Follower {
    async fn run(mut self, mut ending: watch::Receiver<Option<Ending>>) {
        let name = self.name;
        let mut pause = INTERVAL;
        let ending = loop {
            if let Some(ending) = *ending.borrow_and_update() {
                break ending;
            }
            match self.catch_up().await {
                Ok(()) => pause = INTERVAL,
                Err(error) => {
                    if pause == INTERVAL {
                        tracing::warn!(
                            "{name} cannot be reached, and will get the metrics once it can: {error:#}"
                        );
                    }
                    pause = LONGEST_PAUSE.min(2 * pause);
                }
            }
            let _ = tokio::time::timeout(pause, ending.changed()).await;
        };
        let ended = async {
            self.catch_up().await?;
            self.tracker.end(ending).await
        };
        if let Err(error) = ended.await {
            tracing::warn!(
                "{name} has not taken the last metrics, which a resumed training run sends: {error:#}"
            );
        }
    }

    async fn catch_up(&mut self) -> Result<()> {
        let mark = std::fs::read_to_string(&self.mark).unwrap_or_default();
        let sent_until: f64 = mark.parse().unwrap_or(0.0);
        let mut file = BufReader::new(std::fs::File::open(&self.metrics)?);
        file.seek(SeekFrom::Start(self.offset))?;
        let mut text = String::new();
        while file.read_line(&mut text)? > 0 && text.ends_with('\n') {
            let line: Line = serde_json::from_str(&text)?;
            let time = line
                .get("timestamp")
                .and_then(Value::as_f64)
                .unwrap_or_default();
            if time > sent_until {
                self.tracker.send(&line).await?;
                std::fs::write(&self.mark, time.to_string())?;
            }
            self.offset += text.len() as u64;
            text.clear();
        }
        Ok(())
    }
}
