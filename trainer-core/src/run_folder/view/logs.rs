//! Reads a run's settings and logs for the viewer. The run may still be writing them.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rllm_gateway::internal::viewer::{Call, Conversation, LogRows, LoggedEpisode, Row, RunLogs};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::index::Index;
use crate::run_folder::logs::LOG_PREFIXES;
use crate::run_folder::{SETTINGS, numbered};

/// An episode is looked for this many steps past the staleness limit, which a resume may have
/// lowered.
const SPARE_STEPS: u64 = 8;

pub(super) struct Logs {
    folder: PathBuf,
    /// The most steps that can pass between the start of a session and the log of its episode.
    longest_wait: u64,
}

pub(super) fn read_settings(folder: &Path) -> Result<Value> {
    Ok(rllm_common::settings::read_yaml(&folder.join(SETTINGS))?.into())
}

impl Logs {
    pub fn new(folder: &Path, settings: &Value) -> Self {
        let staleness = settings["algorithm"]["max_staleness"].as_u64();
        Self {
            folder: folder.into(),
            longest_wait: staleness.unwrap_or(0).saturating_add(SPARE_STEPS),
        }
    }

    fn path_of(&self, log: &str) -> PathBuf {
        self.folder.join("episodes").join(format!("{log}.jsonl"))
    }

    fn index(&self, log: &str) -> Result<Arc<Index>> {
        let is_log = LOG_PREFIXES.iter().any(|prefix| {
            log.strip_prefix(prefix)
                .is_some_and(|step| step.parse::<usize>().is_ok())
        });
        let path = self.path_of(log);
        ensure!(is_log && path.exists(), "there is no log {log:?}");
        Index::of(&path, log)
    }

    /// Names the logs that may hold the episode of a session with this metadata, likeliest first.
    fn logs_of_session(&self, metadata: &Map<String, Value>) -> Vec<String> {
        let Some(step) = metadata.get("step").and_then(Value::as_u64) else {
            return Vec::new();
        };
        if metadata.get("is_validation") == Some(&Value::Bool(true)) {
            let validation = format!("val-step-{step}");
            // `eval` logs its episodes as step 0.
            return vec![validation, "step-0".into()];
        }
        let mut names = Vec::new();
        for later in step..=step.saturating_add(self.longest_wait) {
            let name = format!("step-{later}");
            if !self.path_of(&name).exists() {
                break;
            }
            names.push(name);
        }
        names
    }
}

impl RunLogs for Logs {
    fn names(&self) -> Result<Vec<String>> {
        let episodes = self.folder.join("episodes");
        let mut logs = Vec::new();
        for prefix in LOG_PREFIXES {
            for (step, _) in numbered(&episodes, prefix, ".jsonl")?.iter().rev() {
                logs.push(format!("{prefix}{step}"));
            }
        }
        Ok(logs)
    }

    fn settings(&self) -> Result<Value> {
        read_settings(&self.folder)
    }

    fn metrics(&self, first_step: usize) -> Result<Vec<Value>> {
        let path = self.folder.join("metrics.jsonl");
        let text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            text => text.with_context(|| format!("cannot read {}", path.display()))?,
        };
        // An open page asks again and again for the last few steps, so only those are parsed.
        let mut steps = Vec::new();
        for line in text.rsplit(|byte| *byte == b'\n') {
            // A line that is still being written is left out.
            let Ok(metrics) = serde_json::from_slice::<Value>(line) else {
                continue;
            };
            if metrics["step"].as_u64().unwrap_or(0) < first_step as u64 {
                break;
            }
            steps.push(metrics);
        }
        steps.reverse();
        Ok(steps)
    }

    fn rows(&self, log: &str) -> Result<LogRows> {
        Ok(self.index(log)?.rows.clone())
    }

    fn row_of_session(&self, id: &str, metadata: &Map<String, Value>) -> Result<Option<Row>> {
        for log in self.logs_of_session(metadata) {
            let path = self.path_of(&log);
            if path.exists()
                && let Some(row) = Index::of(&path, &log)?.row(id)
            {
                return Ok(Some(row.clone()));
            }
        }
        Ok(None)
    }

    fn episode(&self, log: &str, id: &str) -> Result<LoggedEpisode> {
        let episode = self
            .index(log)?
            .episode(id)?
            .with_context(|| format!("{log} has no {id:?}"))?;
        let mut conversation = Conversation::default();
        for trajectory in items(&episode["trajectories"]) {
            let steps = items(&trajectory["steps"]);
            let prompts = known_prompts(steps);
            for step in steps {
                let prompt = step["id"].as_str().and_then(|id| prompts.get(id));
                let prompt = prompt.copied().unwrap_or_default();
                conversation.add(call(step, prompt, &trajectory["name"]));
            }
        }
        Ok(LoggedEpisode {
            episode,
            conversation,
        })
    }
}

/// Returns the items of a JSON array. Anything else has none.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Returns the messages that each step sent, by its id, as far as the log shows them.
///
/// Only a trajectory's last step keeps its messages. Those of a step that it continues are the ones
/// before that step's reply.
fn known_prompts(steps: &[Value]) -> HashMap<&str, &[Value]> {
    let mut prompts = HashMap::new();
    for step in steps.iter().rev() {
        let id = step["id"].as_str().unwrap_or_default();
        let prompt = *prompts.entry(id).or_insert(items(&step["input"]));
        let metadata = &step["metadata"];
        let is_reply = |message: &Value| message["role"] == "assistant";
        // A last message in the model's name is the start of this step's own reply.
        let history = prompt.split_last().map_or(prompt, |(_, history)| history);
        if metadata["branch"].is_null()
            && let Some(continued) = metadata["continues"].as_str()
            && let Some(reply) = history.iter().rposition(is_reply)
        {
            prompts.insert(continued, &history[..reply]);
        }
    }
    prompts
}

/// Makes a call from a logged step, for a run whose traces are at a standalone gateway.
///
/// The log has no prompt ids.
fn call(step: &Value, prompt: &[Value], agent: &Value) -> Call {
    let shown = json!({
        "reply": step["output"],
        "logprobs": step["logprobs"],
        "agent": agent,
        "status": "complete",
        "metadata": step["metadata"],
        "finish_reason": step["metadata"]["finish_reason"],
        "weight_version": step["weight_version"],
    });
    Call {
        id: step["id"].as_str().unwrap_or_default().into(),
        messages: prompt.into(),
        reply_ids: Deserialize::deserialize(&step["response_ids"]).unwrap_or_default(),
        shown: serde_json::from_value(shown).unwrap_or_default(),
        ..Call::default()
    }
}
