//! The queries that only the viewer makes.

use rusqlite::named_params;
use serde::Serialize;

use super::{Reader, Result};

const SUMMARIES: &str = "
    SELECT * FROM (
        SELECT sessions.id, uid, created_at,
            CAST(coalesce(
                scored.body ->> 'task_id',
                closed.body ->> 'task_id',
                closed.body ->> '$.task.id',
                metadata ->> 'task_id'
            ) AS TEXT) AS task_id,
            coalesce(
                nullif(scored.body -> 'task', 'null'),
                nullif(closed.body -> 'task', 'null')
            ),
            scored.body ->> 'reward',
            scored.body ->> 'is_correct' IS 1
        FROM sessions
        LEFT JOIN outcomes scored ON scored.session = sessions.id AND scored.state = 'scored'
        LEFT JOIN outcomes closed ON closed.session = sessions.id AND closed.state = 'closed'
    )
    WHERE id < :before AND (:task IS NULL OR task_id = :task)
    ORDER BY id DESC LIMIT :limit";

const CALL_COUNTS: &str = "
    SELECT count(*),
        count(*) FILTER (WHERE status != 0),
        count(*) FILTER (WHERE status = 0 AND head ->> '$.metadata.untrainable' IS NOT NULL),
        count(*) FILTER (WHERE head ->> '$.metadata.branch' IS NOT NULL)
    FROM traces WHERE session = ?";

/// Which sessions to summarise.
pub(crate) struct SummaryFilter<'a> {
    /// Only sessions before this row are listed.
    pub before: i64,
    pub task: Option<&'a str>,
    pub limit: usize,
}

/// What is known of a session without reading its calls.
pub(crate) struct SessionSummary {
    pub row: i64,
    pub uid: String,
    pub created_at: f64,
    pub task_id: Option<String>,
    /// The JSON of the `task` that the session ended with.
    pub task: Option<String>,
    pub reward: Option<f64>,
    pub is_correct: bool,
}

/// How many calls a session made, and how many of them need a look.
#[derive(Clone, Copy, Default, Serialize)]
pub struct CallCounts {
    /// All calls, however they ended.
    pub total: u32,
    /// The calls whose whole reply did not reach the agent.
    pub failed: u32,
    /// The delivered calls that cannot be trained on.
    pub untrainable: u32,
    /// The calls that could not continue an earlier call's token ids.
    pub branched: u32,
}

impl Reader<'_> {
    pub fn has_sessions(self) -> Result<bool> {
        let first: Option<i64> = self.value("SELECT id FROM sessions LIMIT 1", [])?;
        Ok(first.is_some())
    }

    /// Summarises sessions, newest first.
    pub fn session_summaries(self, filter: &SummaryFilter) -> Result<Vec<SessionSummary>> {
        let values = named_params! {
            ":before": filter.before,
            ":task": filter.task,
            ":limit": filter.limit as i64,
        };
        self.all_rows(SUMMARIES, values, |row| {
            Ok(SessionSummary {
                row: row.get(0)?,
                uid: row.get(1)?,
                created_at: row.get(2)?,
                task_id: row.get(3)?,
                task: row.get(4)?,
                reward: row.get(5)?,
                is_correct: row.get(6)?,
            })
        })
    }

    /// Counts the calls of the session in the row `session`.
    pub fn call_counts(self, session: i64) -> Result<CallCounts> {
        let counts = self.first_row(CALL_COUNTS, [session], |row| {
            Ok(CallCounts {
                total: row.get(0)?,
                failed: row.get(1)?,
                untrainable: row.get(2)?,
                branched: row.get(3)?,
            })
        })?;
        Ok(counts.unwrap_or_default())
    }

    /// The id of the first trace of the session in the row `session`.
    pub fn first_trace_id(self, session: i64) -> Result<Option<String>> {
        let sql = "SELECT trace_id FROM traces WHERE session = ? ORDER BY id LIMIT 1";
        self.value(sql, [session])
    }

    /// The text of the last reply that was delivered in the session in the row `session`.
    pub fn last_reply_text(self, session: i64) -> Result<Option<String>> {
        let sql = "SELECT CAST(coalesce(head ->> '$.message.content', '') AS TEXT) FROM traces
                   WHERE session = ? AND status = 0 ORDER BY id DESC LIMIT 1";
        self.value(sql, [session])
    }

    /// The rewards of the most recently scored sessions, newest first.
    pub fn latest_rewards(self, limit: usize) -> Result<Vec<f64>> {
        let sql = "SELECT body ->> 'reward' FROM outcomes
                   WHERE state = 'scored' ORDER BY id DESC LIMIT ?";
        self.all_rows(sql, [limit as i64], |row| Ok(row.get(0)?))
    }
}
