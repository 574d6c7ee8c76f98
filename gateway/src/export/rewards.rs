//! Finds the reward of a recorded call: in its database, or in the logs of the run that it is from.

use std::collections::HashMap;
use std::io::BufRead;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::episode::step::DEFAULT_TRAJECTORY;
use crate::store::{Reader, SessionState};
use crate::trace::Trace;

pub(super) enum Rewards {
    /// Sessions were scored at the gateway.
    InDatabase,
    /// A run scored its sessions itself, and those that it did not log are not wanted.
    OfRun(HashMap<String, SessionRewards>),
}

#[derive(Clone, Default, Deserialize)]
pub(super) struct SessionRewards {
    reward: Option<f64>,
    /// By a trajectory's name.
    trajectories: Option<HashMap<String, f64>>,
    #[serde(skip)]
    by_trace: HashMap<String, f64>,
}

#[derive(Deserialize)]
struct LoggedEpisode {
    id: String,
    reward: Option<f64>,
    trajectories: Vec<LoggedTrajectory>,
}

#[derive(Deserialize)]
struct LoggedTrajectory {
    reward: Option<f64>,
    steps: Vec<LoggedStep>,
}

#[derive(Deserialize)]
struct LoggedStep {
    id: String,
}

impl Rewards {
    pub fn beside(database: &Path) -> Result<Self> {
        if !database.with_file_name("run.json").is_file() {
            return Ok(Self::InDatabase);
        }
        let mut sessions = HashMap::new();
        for entry in database.with_file_name("episodes").read_dir()? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with("step-") {
                let path = entry.path();
                read_log(&path, &mut sessions)
                    .with_context(|| format!("cannot read {}", path.display()))?;
            }
        }
        Ok(Self::OfRun(sessions))
    }

    /// Returns `None` if the session is not wanted.
    pub fn of_session(&self, reader: Reader, uid: &str) -> Result<Option<SessionRewards>> {
        match self {
            Self::OfRun(sessions) => Ok(sessions.get(uid).cloned()),
            Self::InDatabase => {
                let score: Option<_> =
                    serde_json::from_value(reader.outcome(uid, SessionState::Scored)?)?;
                Ok(Some(score.unwrap_or_default()))
            }
        }
    }
}

fn read_log(path: &Path, sessions: &mut HashMap<String, SessionRewards>) -> Result<()> {
    for line in rllm_common::text::open(path)?.lines() {
        let episode: LoggedEpisode = match serde_json::from_str(&line?) {
            // The run is still writing this line, or was killed while it did.
            Err(error) if error.is_eof() => continue,
            parsed => parsed?,
        };
        let mut rewards = SessionRewards {
            reward: episode.reward,
            ..SessionRewards::default()
        };
        for trajectory in episode.trajectories {
            for step in trajectory.steps {
                rewards
                    .by_trace
                    .extend(trajectory.reward.map(|reward| (step.id, reward)));
            }
        }
        sessions.insert(episode.id, rewards);
    }
    Ok(())
}

impl SessionRewards {
    pub fn of(&self, trace: &Trace) -> Option<f64> {
        let name = trace.agent.as_deref().unwrap_or(DEFAULT_TRAJECTORY);
        let by_name = self
            .trajectories
            .as_ref()
            .and_then(|rewards| rewards.get(name));
        self.by_trace
            .get(&trace.trace_id)
            .or(by_name)
            .copied()
            .or(self.reward)
    }
}
