//! Lists and groups of a database's sessions, and the curve of their rewards.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::Query;
use super::messages::text_of;
use super::rows::{Member, PAGE, Row, Search, describe_group, preview};
use super::run::RunLogs;
use crate::store::{self, Reader, SessionSummary, SummaryFilter};

/// How many of the most recently scored sessions the curve covers.
const CURVE_SESSIONS: usize = 10_000;
/// The most points that the curve has.
const CURVE_POINTS: usize = 100;
/// How many sessions are read from the database at a time.
const BATCH: usize = 256;
/// A filter that finds little would read a whole run, so a page ends early after this long.
const SEARCH_TIME: Duration = Duration::from_secs(1);

/// The sessions of a gateway or of a run.
#[derive(Clone, Copy)]
pub(super) struct Sessions<'a> {
    pub reader: Reader<'a>,
    /// A run keeps its scores in these logs, and not in its database.
    pub logs: Option<&'a dyn RunLogs>,
}

impl Sessions<'_> {
    /// Returns a page of sessions, newest first, and where the next page starts if there is one.
    pub fn list(self, query: &Query) -> Result<Value> {
        let started = Instant::now();
        let search = Search::new(&query.search);
        let mut rows = Vec::new();
        let mut before = query.from.unwrap_or(i64::MAX);
        let mut has_read_one = false;
        loop {
            let batch = self.batch(before, query)?;
            if batch.is_empty() {
                return Ok(json!({"rows": rows, "next": null}));
            }
            for session in batch {
                if has_read_one && started.elapsed() > SEARCH_TIME {
                    return Ok(json!({"rows": rows, "next": before, "is_unfinished": true}));
                }
                if let Some(row) = self.wanted_row(&session, query, &search)? {
                    if rows.len() == PAGE {
                        return Ok(json!({"rows": rows, "next": before}));
                    }
                    rows.push(row);
                }
                before = session.row;
                has_read_one = true;
            }
        }
    }

    /// Describes all sessions of the query's task.
    pub fn group(self, query: &Query) -> Result<Value> {
        let mut members = Vec::new();
        let mut before = i64::MAX;
        loop {
            let batch = self.batch(before, query)?;
            if batch.is_empty() {
                return Ok(describe_group(members, query));
            }
            for session in batch {
                members.push(Member::from(&self.scored_row(&session)?));
                before = session.row;
            }
        }
    }

    fn batch(self, before: i64, query: &Query) -> store::Result<Vec<SessionSummary>> {
        self.reader.session_summaries(&SummaryFilter {
            before,
            task: query.task.as_deref(),
            limit: BATCH,
        })
    }

    /// Each part of the row is read only once the cheaper filters have passed.
    fn wanted_row(
        self,
        session: &SessionSummary,
        query: &Query,
        search: &Search,
    ) -> Result<Option<Row>> {
        let mut row = self.scored_row(session)?;
        if !row.has_outcome(query.outcome) {
            return Ok(None);
        }
        if query.mark.is_some() {
            row.calls = self.reader.call_counts(session.row)?;
            if !row.has_mark(query.mark) {
                return Ok(None);
            }
        }
        if row.task.is_empty() {
            row.task = self.task_text(session)?.into();
        }
        if !search.finds(&row) {
            return Ok(None);
        }
        if query.mark.is_none() {
            row.calls = self.reader.call_counts(session.row)?;
        }
        let reply = self.reader.last_reply_text(session.row)?;
        row.answer = reply.as_deref().map(preview);
        Ok(Some(row))
    }

    fn scored_row(self, session: &SessionSummary) -> Result<Row> {
        let row = match self.logged_row(&session.uid)? {
            Some(row) => row,
            None => Row {
                id: session.uid.clone(),
                task_id: session.task_id.clone(),
                reward: session.reward,
                is_correct: session.is_correct,
                ..Row::default()
            },
        };
        Ok(Row {
            time: Some(session.created_at),
            ..row
        })
    }

    /// Finds the episode that the run made of a session.
    pub fn logged_row(self, uid: &str) -> Result<Option<Row>> {
        let Some(logs) = self.logs else {
            return Ok(None);
        };
        match self.reader.session(uid)? {
            Some(session) => logs.row_of_session(uid, &session.metadata),
            None => Ok(None),
        }
    }

    /// A session that ended without a `task` is known by what the user said in its first call.
    fn task_text(self, session: &SessionSummary) -> store::Result<String> {
        if let Some(task) = &session.task {
            let task = crate::episode::task::describe(&Value::Null, &serde_json::from_str(task)?);
            let text = text_of(&task["instruction"]);
            if !text.is_empty() {
                return Ok(text);
            }
        }
        let Some(trace_id) = self.reader.first_trace_id(session.row)? else {
            return Ok(String::new());
        };
        let trace = match self.reader.trace(&trace_id) {
            // The list must still open. The session's own page reports the damage.
            Err(error) if error.is_damage() => None,
            trace => trace?,
        };
        let Some(trace) = trace else {
            return Ok(String::new());
        };
        let mut messages = crate::wire::json::lossy(trace.messages.get().as_bytes());
        if let Some(messages) = messages.as_array_mut() {
            messages.retain(|message| message["role"] == "user");
        }
        Ok(text_of(&messages))
    }
}

/// Returns the mean rewards of consecutive batches of sessions, in the form of a run's metrics.
pub(super) fn reward_curve(reader: Reader) -> store::Result<Value> {
    let mut rewards = reader.latest_rewards(CURVE_SESSIONS)?;
    rewards.reverse();
    let sessions_per_point = rewards.len().div_ceil(CURVE_POINTS).max(1);

    let mut points = Vec::new();
    let mut sessions_seen = 0;
    for batch in rewards.chunks(sessions_per_point) {
        sessions_seen += batch.len();
        let mean = batch.iter().sum::<f64>() / batch.len() as f64;
        points.push(json!({"step": sessions_seen, "reward/mean": mean}));
    }
    Ok(points.into())
}
