//! Answers the viewer's reads of one run, from its logs and its database together.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::rows::{Member, PAGE, Row, Search, describe_group};
use super::sessions::Sessions;
use super::{Conversation, Query, Vocabularies};
use crate::store::{self, Reader};

/// What a run's folder holds beside its traces.
pub trait RunLogs: Send + Sync + 'static {
    /// Returns the names of the run's episode logs.
    fn names(&self) -> Result<Vec<String>>;

    /// Returns the settings that the run was last started with.
    fn settings(&self) -> Result<Value>;

    /// Returns the run's metrics from `first_step` on, as one object for each training step.
    fn metrics(&self, first_step: usize) -> Result<Vec<Value>>;

    /// Returns a row for each episode in `log`.
    fn rows(&self, log: &str) -> Result<LogRows>;

    /// Finds the episode that was made of the session with this id and metadata.
    fn row_of_session(&self, id: &str, metadata: &Map<String, Value>) -> Result<Option<Row>>;

    /// Returns an episode, and as much of its calls as the log has.
    fn episode(&self, log: &str, id: &str) -> Result<LoggedEpisode>;
}

/// The episodes of one log, in its order.
#[derive(Clone)]
pub struct LogRows {
    /// A row for each line that could be read.
    pub rows: Arc<[Row]>,
    /// How many lines could not be read.
    pub damaged_lines: usize,
}

/// An episode as its log has it.
pub struct LoggedEpisode {
    /// The episode's line.
    pub episode: Value,
    /// Its steps as a conversation, for a run that has no traces.
    pub conversation: Conversation,
}

/// A run that the viewer shows.
pub struct Run {
    /// It tells this run from the viewer's others.
    pub name: String,
    /// The run's model. If its tokenizer is on this machine, tokens are shown as text.
    pub model: String,
    /// The path of the run's trace database, which need not exist.
    pub database: PathBuf,
    /// The run's settings, metrics and episode logs.
    pub logs: Box<dyn RunLogs>,
}

impl Run {
    /// Answers `/ui/api/{endpoint}`.
    pub(super) fn read(
        &self,
        endpoint: &str,
        query: &Query,
        vocabularies: &Vocabularies,
    ) -> Result<Value> {
        match (endpoint, query.log.as_deref()) {
            ("overview", _) => Ok(json!({
                "run": {"name": self.name, "logs": self.logs.names()?},
                "has_sessions": self.has_sessions(),
            })),
            ("settings", _) => self.logs.settings(),
            ("metrics", _) => Ok(self.logs.metrics(query.offset())?.into()),
            ("list", Some(log)) if self.has_sessions() => {
                store::inspect(&self.database, |reader| self.list(log, query, Some(reader)))
            }
            ("list", Some(log)) => self.list(log, query, None),
            ("group", Some(log)) => self.group(log, query),
            ("episode", Some(log)) => self.episode(log, &query.id, vocabularies),
            _ => store::inspect(&self.database, |reader| {
                let sessions = Sessions {
                    reader,
                    logs: Some(self.logs.as_ref()),
                };
                if endpoint == "episode"
                    && let Some(log) = sessions.logged_row(&query.id)?.and_then(|row| row.log)
                {
                    return self.episode(&log, &query.id, vocabularies);
                }
                super::read_sessions(sessions, endpoint, query, vocabularies)
            }),
        }
    }

    /// A database that cannot be read counts as having some, so that its error is shown.
    fn has_sessions(&self) -> bool {
        let has_content = self.database.metadata().is_ok_and(|file| file.len() > 0);
        has_content
            && store::inspect(&self.database, |reader| Ok(reader.has_sessions()?)).unwrap_or(true)
    }

    fn list(&self, log: &str, query: &Query, database: Option<Reader>) -> Result<Value> {
        let LogRows {
            rows: logged,
            damaged_lines,
        } = self.logs.rows(log)?;
        let search = Search::new(&query.search);
        let mut rows = Vec::new();
        let mut next = None;
        for (index, row) in logged.iter().enumerate().skip(query.offset()) {
            let is_of_task = row.is_of(query.task.as_deref());
            if !(is_of_task && row.has_outcome(query.outcome) && search.finds(row)) {
                continue;
            }
            let mut row = row.clone();
            // A log has only the calls that were delivered.
            if let Some(reader) = database
                && let Some(session) = reader.session_row(&row.id)?
            {
                row.calls = reader.call_counts(session)?;
            }
            if !row.has_mark(query.mark) {
                continue;
            }
            if rows.len() == PAGE {
                next = Some(index);
                break;
            }
            rows.push(row);
        }
        Ok(json!({"rows": rows, "next": next, "damaged_lines": damaged_lines}))
    }

    fn group(&self, log: &str, query: &Query) -> Result<Value> {
        let rows = self.logs.rows(log)?.rows;
        let of_task = rows.iter().filter(|row| row.is_of(query.task.as_deref()));
        Ok(describe_group(of_task.map(Member::from).collect(), query))
    }

    /// Describes an episode of a log. Its conversation comes from the database, if that has it.
    fn episode(&self, log: &str, id: &str, vocabularies: &Vocabularies) -> Result<Value> {
        let LoggedEpisode {
            mut episode,
            mut conversation,
        } = self.logs.episode(log, id)?;
        if self.has_sessions() {
            store::inspect(&self.database, |reader| {
                if reader.session_row(id)?.is_some() {
                    conversation = Conversation::of_session(reader, id)?;
                }
                Ok(())
            })?;
        }
        episode["log"] = log.into();
        episode["conversation"] = conversation.describe(vocabularies);
        Ok(episode)
    }
}
