//! Indexes episode logs, so that the viewer reads a large log once and then only single lines.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result};
use rllm_gateway::internal::viewer::{CallCounts, LogRows, Row, preview, text_of};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

/// Once the kept indexes of all runs take this much memory, they are dropped.
const MAX_KEPT_BYTES: usize = 256 << 20;
/// About what a row takes in an index, apart from its task's text.
const ROW_BYTES: usize = 800;

static KEPT: LazyLock<Mutex<KeptIndexes>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct KeptIndexes {
    by_path: HashMap<PathBuf, Arc<Index>>,
    bytes: usize,
}

/// It changes when a log grows, or is written again after a resume.
#[derive(PartialEq)]
struct FileVersion {
    length: u64,
    modified: SystemTime,
}

struct Place {
    row: usize,
    /// Where the episode's line starts in the file.
    offset: u64,
}

/// What a log holds, and where.
pub(super) struct Index {
    path: PathBuf,
    version: FileVersion,
    pub rows: LogRows,
    places: HashMap<String, Place>,
    bytes: usize,
}

impl Index {
    /// Returns the index of the log called `log` at `path`, as that file is now.
    pub fn of(path: &Path, log: &str) -> Result<Arc<Self>> {
        let cannot_read = || format!("cannot read {}", path.display());
        let file = path.metadata().with_context(cannot_read)?;
        let version = FileVersion {
            length: file.len(),
            modified: file.modified()?,
        };
        let lock = || KEPT.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(index) = lock().by_path.get(path)
            && index.version == version
        {
            return Ok(Arc::clone(index));
        }

        let index = Arc::new(Self::read(path, log, version).with_context(cannot_read)?);
        let mut kept = lock();
        if kept.bytes > MAX_KEPT_BYTES {
            *kept = KeptIndexes::default();
        }
        kept.bytes += index.bytes;
        kept.by_path.insert(path.into(), Arc::clone(&index));
        Ok(index)
    }

    fn read(path: &Path, log: &str, version: FileVersion) -> Result<Self> {
        let mut file = BufReader::new(File::open(path)?);
        let mut rows: Vec<Row> = Vec::new();
        let mut places = HashMap::new();
        let mut damaged_lines = 0;
        let mut bytes = 0;
        let mut offset = 0;
        let mut line = Vec::new();
        while file.read_until(b'\n', &mut line)? > 0 {
            if let Ok(episode) = serde_json::from_slice::<EpisodeLine>(&line) {
                let mut row = episode.into_row(log);
                // The rollouts of a task stand together, and share its text.
                match rows.last() {
                    Some(previous) if previous.task == row.task => {
                        row.task = Arc::clone(&previous.task);
                    }
                    _ => bytes += row.task.len(),
                }
                bytes += ROW_BYTES;
                let place = Place {
                    row: rows.len(),
                    offset,
                };
                places.insert(row.id.clone(), place);
                rows.push(row);
            } else if line.ends_with(b"\n") {
                // A line without its end is still being written.
                damaged_lines += 1;
            }
            offset += line.len() as u64;
            line.clear();
        }
        Ok(Self {
            path: path.into(),
            version,
            rows: LogRows {
                rows: rows.into(),
                damaged_lines,
            },
            places,
            bytes,
        })
    }

    pub fn row(&self, id: &str) -> Option<&Row> {
        self.rows.rows.get(self.places.get(id)?.row)
    }

    /// Reads the whole line of an episode, if the log has it.
    pub fn episode(&self, id: &str) -> Result<Option<Value>> {
        let Some(place) = self.places.get(id) else {
            return Ok(None);
        };
        let mut file = BufReader::new(File::open(&self.path)?);
        file.seek(SeekFrom::Start(place.offset))?;
        let mut line = Vec::new();
        file.read_until(b'\n', &mut line)?;
        let episode: Value = serde_json::from_slice(&line)?;
        // A resume may have replaced the file since it was indexed.
        Ok((episode["id"] == id).then_some(episode))
    }
}

/// What a row needs of a log's line. The rest, which is most of it, is not kept.
#[derive(Default, Deserialize)]
#[serde(default)]
struct EpisodeLine {
    id: String,
    task: TaskPart,
    trajectories: Vec<TrajectoryPart>,
    artifacts: ArtifactsPart,
    reward: Option<f64>,
    is_correct: bool,
    metadata: MetadataPart,
    /// A skipped session's line has only this field, the next two, and `id`.
    task_id: Option<String>,
    reason: Option<String>,
    error: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TaskPart {
    id: Option<String>,
    instruction: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TrajectoryPart {
    advantage: Option<f64>,
    steps: Vec<StepPart>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StepPart {
    metadata: MetadataPart,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ArtifactsPart {
    answer: Value,
}

/// The fields that are read from the metadata of an episode or of a step.
#[derive(Default, Deserialize)]
#[serde(default)]
struct MetadataPart {
    error: Value,
    untrainable: Option<IgnoredAny>,
    branch: Option<IgnoredAny>,
}

impl EpisodeLine {
    fn into_row(self, log: &str) -> Row {
        let mut calls = CallCounts::default();
        let mut advantages = Vec::new();
        for trajectory in &self.trajectories {
            advantages.extend(trajectory.advantage);
            for step in &trajectory.steps {
                calls.total += 1;
                calls.untrainable += u32::from(step.metadata.untrainable.is_some());
                calls.branched += u32::from(step.metadata.branch.is_some());
            }
        }
        let note = match (self.reason, preview_of(&self.error)) {
            (Some(reason), Some(error)) => Some(format!("{reason}: {error}")),
            (Some(reason), None) => Some(reason),
            (None, _) => preview_of(&self.metadata.error),
        };
        Row {
            id: self.id,
            log: Some(log.into()),
            task_id: self.task_id.or(self.task.id),
            task: text_of(&self.task.instruction).into(),
            time: None,
            reward: self.reward,
            is_correct: self.is_correct,
            advantages,
            calls,
            answer: preview_of(&self.artifacts.answer),
            note,
        }
    }
}

fn preview_of(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(preview(text)),
        other => Some(preview(&other.to_string())),
    }
}
