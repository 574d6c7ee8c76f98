//! Queries on sessions and traces.

use std::collections::VecDeque;

use rusqlite::types::FromSql;
use rusqlite::{Connection, OptionalExtension, Row, params};
use serde_json::{Map, Value};

use super::row::{self, COLUMNS, Contents};
use super::{Result, StoreError, delta};
use crate::chat::history::History;
use crate::session::{SessionInfo, SessionSettings};
use crate::trace::Trace;

/// A page of traces ends once it holds this much.
const PAGE_BYTES: usize = 1 << 20;
/// Decoded traces that a cursor keeps, as the likely bases of the next ones.
const RECENT_CONTENTS: usize = 8;

const SESSION_INFO: &str = "SELECT id, uid, created_at, metadata,
    (SELECT count(*) FROM traces WHERE session = sessions.id AND status = 0) FROM sessions";

#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub(super) &'a Connection);

#[derive(Debug, Clone, Default)]
pub(crate) struct TraceFilter {
    /// `None` reads every session.
    pub sessions: Option<Vec<String>>,
    pub since: Option<f64>,
    /// The row to continue after.
    pub after: i64,
    pub limit: Option<usize>,
    /// Also aborted and failed calls.
    pub all_statuses: bool,
}

/// A listing of traces that is read a page at a time, with no transaction left open between pages.
pub(crate) struct TraceCursor {
    rows: VecDeque<(i64, String)>,
    recent: VecDeque<(i64, Contents)>,
    /// For a listing of every session, whose rows are found as it goes.
    unlisted: Option<TraceFilter>,
}

impl Reader<'_> {
    fn value<T: FromSql>(self, sql: &str, values: impl rusqlite::Params) -> Result<Option<T>> {
        Ok(self.0.prepare_cached(sql)?.query_row(values, |row| row.get(0)).optional()?)
    }

    pub fn session_row(self, uid: &str) -> Result<Option<i64>> {
        self.value("SELECT id FROM sessions WHERE uid = ?", [uid])
    }

    pub fn weight_version(self) -> Result<Option<i64>> {
        self.value("SELECT value FROM settings WHERE name = 'weight_version'", [])
    }

    pub fn session_with_key(self, key_digest: &[u8]) -> Result<Option<String>> {
        self.value("SELECT uid FROM session_keys JOIN sessions ON id = session WHERE sha256 = ?", [key_digest])
    }

    pub fn session_settings(self, uid: &str) -> Result<SessionSettings> {
        let sql = "SELECT sampling_params, EXISTS (SELECT 1 FROM outcomes WHERE session = sessions.id)
                   FROM sessions WHERE uid = ?";
        let found = self.0.prepare_cached(sql)?.query_row([uid], |row| Ok((row.get(0)?, row.get(1)?))).optional()?;
        let (sampling_params, closed) = found.unwrap_or_default();
        Ok(SessionSettings { sampling_params: object(sampling_params)?, closed })
    }

    pub fn session(self, uid: &str) -> Result<Option<SessionInfo>> {
        let mut statement = self.0.prepare_cached(&format!("{SESSION_INFO} WHERE uid = ?"))?;
        statement.query([uid])?.next()?.map(session_info).transpose()
    }

    /// Sessions in the order made.
    pub fn sessions_after(self, row: i64, since: Option<f64>, limit: usize) -> Result<Vec<SessionInfo>> {
        let sql = format!("{SESSION_INFO} WHERE id > ? AND created_at >= ? ORDER BY id LIMIT ?");
        let mut statement = self.0.prepare_cached(&sql)?;
        statement.query_and_then(params![row, since.unwrap_or(f64::MIN), limit as i64], session_info)?.collect()
    }

    /// Some of the sessions whose last activity was before `time`, with the time of it, idlest first.
    pub fn idle_sessions(self, time: f64) -> Result<Vec<(String, f64)>> {
        let mut statement = self.0.prepare_cached(
            "SELECT * FROM (
                 SELECT uid, max(
                     created_at,
                     coalesce((SELECT timestamp FROM traces WHERE session = sessions.id ORDER BY id DESC), 0),
                     coalesce((SELECT max(timestamp) FROM outcomes WHERE session = sessions.id), 0)
                 ) AS last_active
                 FROM sessions
                 -- Ids follow the order of making, so the search stops at the first session that is too young.
                 WHERE id < coalesce((SELECT id FROM sessions WHERE created_at >= ?1 ORDER BY id), 1 << 62)
                   AND last_active < ?1
                 ORDER BY id LIMIT 1024
             ) ORDER BY last_active LIMIT 256",
        )?;
        Ok(statement.query_map([time], |row| Ok((row.get(0)?, row.get(1)?)))?.collect::<rusqlite::Result<_>>()?)
    }

    /// The file can be larger: it keeps the pages of deleted traces for new ones.
    pub fn used_bytes(self) -> Result<i64> {
        let sql = "SELECT (page_count - freelist_count) * page_size
                   FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        Ok(self.value(sql, [])?.unwrap_or(0))
    }

    /// The history and the id of each of a session's delivered calls that has one, oldest first.
    pub fn histories(self, uid: &str) -> Result<Vec<(History, String)>> {
        let mut statement = self.0.prepare_cached(
            "SELECT history, trace_id FROM traces WHERE session = (SELECT id FROM sessions WHERE uid = ?)
             AND status = 0 AND history IS NOT NULL ORDER BY id",
        )?;
        Ok(statement
            .query_map([uid], |row| Ok((History(row.get(0)?), row.get(1)?)))?
            .collect::<rusqlite::Result<_>>()?)
    }

    pub fn trace(self, trace_id: &str) -> Result<Option<Trace>> {
        let Some(row) = self.trace_row(trace_id)? else { return Ok(None) };
        let rows = [(row, trace_id.to_owned())].into();
        Ok(TraceCursor { rows, recent: VecDeque::new(), unlisted: None }.next_page(self)?.pop())
    }

    pub fn trace_row(self, trace_id: &str) -> Result<Option<i64>> {
        self.value("SELECT id FROM traces WHERE trace_id = ?", [trace_id])
    }

    /// Starts a listing, oldest first.
    pub fn traces(self, filter: TraceFilter) -> Result<TraceCursor> {
        let Some(sessions) = &filter.sessions else {
            return Ok(TraceCursor { rows: VecDeque::new(), recent: VecDeque::new(), unlisted: Some(filter) });
        };
        let mut statement = self.0.prepare_cached(
            "SELECT id, trace_id FROM traces WHERE session = (SELECT id FROM sessions WHERE uid = ?)
             AND id > ? AND timestamp >= ? AND (status = 0 OR ?) ORDER BY id LIMIT ?",
        )?;
        let limit = filter.limit.unwrap_or(usize::MAX);
        let mut rows = Vec::new();
        for uid in sessions {
            let most = i64::try_from(limit).unwrap_or(-1);
            let values = params![uid, filter.after, filter.since.unwrap_or(f64::MIN), filter.all_statuses, most];
            for row in statement.query_map(values, |row| Ok((row.get(0)?, row.get(1)?)))? {
                rows.push(row?);
            }
        }
        rows.sort_unstable();
        rows.dedup();
        rows.truncate(limit);
        Ok(TraceCursor { rows: rows.into(), recent: VecDeque::new(), unlisted: None })
    }
}

impl TraceCursor {
    /// Empty at the end of the listing.
    pub fn next_page(&mut self, reader: Reader) -> Result<Vec<Trace>> {
        // One snapshot, so that a deletion cannot cut a chain of deltas while we follow it.
        let _snapshot = reader.0.is_autocommit().then(|| reader.0.unchecked_transaction()).transpose()?;
        let sql = format!(
            "SELECT {COLUMNS} FROM traces JOIN sessions ON sessions.id = session WHERE traces.id = ? AND trace_id = ?"
        );
        let mut statement = reader.0.prepare_cached(&sql)?;
        let (mut page, mut bytes) = (Vec::new(), 0);
        while bytes < PAGE_BYTES
            && let Some((id, trace_id)) = self.next_row(reader)?
        {
            let mut found = statement.query(params![id, trace_id])?;
            let Some(row) = found.next()? else {
                // It was deleted since it was listed, and row numbers may have been given out again.
                self.recent.clear();
                continue;
            };
            let mut contents = self.contents_of(row.get(1)?, reader)?;
            apply_deltas(&mut contents, row)?;
            page.push(row::decode(row, &contents)?);
            bytes += 1024 + contents.iter().map(Vec::len).sum::<usize>();
            self.recent.truncate(RECENT_CONTENTS - 1);
            self.recent.push_front((id, contents));
        }
        Ok(page)
    }

    fn next_row(&mut self, reader: Reader) -> Result<Option<(i64, String)>> {
        let Some(filter) = &mut self.unlisted else { return Ok(self.rows.pop_front()) };
        let sql = "SELECT id, trace_id FROM traces WHERE id > ? AND timestamp >= ? AND (status = 0 OR ?) ORDER BY id";
        let values = params![filter.after, filter.since.unwrap_or(f64::MIN), filter.all_statuses];
        let next = reader.0.prepare_cached(sql)?.query_row(values, |row| Ok((row.get(0)?, row.get(1)?))).optional()?;
        if let Some((id, _)) = &next {
            filter.after = *id;
        }
        Ok(next)
    }

    /// Rebuilds a row's contents from the nearest row that is decoded already or stored whole.
    fn contents_of(&self, mut next: Option<i64>, reader: Reader) -> Result<Contents> {
        let mut chain = Vec::new();
        let mut contents = Contents::default();
        while let Some(id) = next {
            if let Some((_, known)) = self.recent.iter().find(|(row, _)| *row == id) {
                contents = known.clone();
                break;
            }
            chain.push(id);
            next = reader
                .value("SELECT base FROM traces WHERE id = ? AND coalesce(base, 0) < id", [id])?
                .ok_or_else(|| StoreError::Damaged("the trace that it extends is missing".into()))?;
        }
        let sql = "SELECT id, base, request, messages, token_ids FROM traces WHERE id = ?";
        for id in chain.into_iter().rev() {
            reader.0.prepare_cached(sql)?.query_row([id], |row| Ok(apply_deltas(&mut contents, row)))??;
        }
        Ok(contents)
    }
}

fn apply_deltas(contents: &mut Contents, row: &Row) -> Result<()> {
    for (column, bytes) in contents.iter_mut().enumerate() {
        let applied = row.get_ref(2 + column)?.as_blob().ok().and_then(|change| delta::apply(bytes, change));
        applied.ok_or_else(|| StoreError::Damaged("it does not fit the trace that it extends".into()))?;
    }
    Ok(())
}

fn session_info(row: &Row) -> Result<SessionInfo> {
    let uid: String = row.get(1)?;
    Ok(SessionInfo {
        row: row.get(0)?,
        session_id: uid.clone(),
        session_uid: uid,
        created_at: row.get(2)?,
        metadata: object(row.get(3)?)?,
        trace_count: row.get(4)?,
    })
}

fn object(text: Option<String>) -> Result<Map<String, Value>> {
    Ok(text.map(|text| serde_json::from_str(&text)).transpose()?.unwrap_or_default())
}
