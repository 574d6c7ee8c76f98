//! Keeps sessions and traces in SQLite. All of the gateway's SQL is in this module.
//!
//! One thread writes, and a write's future ends when it is committed. Any thread may read.

mod compact;
mod cursor;
mod damage;
mod delta;
mod expired;
mod feed;
mod open;
mod reader;
mod reply;
mod row;
mod session;
mod summaries;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use http::StatusCode;
use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, ffi};
use tokio::sync::Semaphore;

pub(crate) use self::compact::Compactor;
pub(crate) use self::cursor::TraceCursor;
pub(crate) use self::feed::EndedRow;
pub(crate) use self::reader::{CallHistory, Reader, TraceFilter};
pub(crate) use self::reply::StoredReply;
pub(crate) use self::row::{Head, NewTrace};
pub(crate) use self::session::{SessionInfo, SessionSettings, SessionState};
pub use self::summaries::CallCounts;
pub(crate) use self::summaries::{SessionSummary, SummaryFilter};
use self::writer::Commit;
pub(crate) use self::writer::{Transaction, Writer};
use crate::error::{ApiError, DAMAGED_SESSION};

/// How many connections for reading are kept open between queries.
const IDLE_READERS: usize = 4;
/// How many slow queries run at once. Each has a thread, a connection and a conversation in memory.
const SLOW_READERS: usize = 8;

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum StoreError {
    #[error(transparent)]
    Sqlite(Arc<rusqlite::Error>),
    #[error("a stored record is damaged: {0}")]
    Damaged(String),
    #[error("session {uid:?} cannot be read, since the trace database is damaged there: {cause}")]
    DamagedSession { uid: String, cause: String },
    #[error("a session was deleted while it was being read")]
    Deleted,
    #[error("the gateway is shutting down")]
    Closed,
}

impl StoreError {
    pub fn is_full(&self) -> bool {
        match self {
            // SQLite reports a quota, and a log index that cannot grow, as I/O errors.
            Self::Sqlite(error) => error.sqlite_error().is_some_and(|error| {
                error.code == ErrorCode::DiskFull
                    || [ffi::SQLITE_IOERR_WRITE, ffi::SQLITE_IOERR_SHMSIZE]
                        .contains(&error.extended_code.get())
            }),
            _ => false,
        }
    }

    /// Whether the file holds something other than what was written to it.
    pub fn is_damage(&self) -> bool {
        match self {
            Self::Sqlite(error) => {
                error.sqlite_error_code() == Some(ErrorCode::DatabaseCorrupt)
                    || matches!(
                        **error,
                        rusqlite::Error::InvalidColumnType(..)
                            | rusqlite::Error::FromSqlConversionFailure(..)
                            | rusqlite::Error::Utf8Error(..)
                    )
            }
            Self::Damaged(_) | Self::DamagedSession { .. } => true,
            Self::Deleted | Self::Closed => false,
        }
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(Arc::new(error))
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        if let StoreError::DamagedSession { .. } = error {
            return Self::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                DAMAGED_SESSION,
                error.to_string(),
            );
        }
        if error.is_full() {
            let message = format!(
                "the disk that holds the trace database is full, so nothing can be stored: {error}"
            );
            return Self::new(StatusCode::INSUFFICIENT_STORAGE, "storage_full", message);
        }
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "storage_error",
            format!("the trace database failed: {error}"),
        )
    }
}

pub(crate) type Result<T> = std::result::Result<T, StoreError>;

/// An open trace database.
pub(crate) struct Store {
    path: PathBuf,
    idle_readers: Mutex<Vec<Connection>>,
    slow_readers: Semaphore,
    pub writer: Writer,
}

impl Store {
    /// Opens the database at `path`, or one in memory.
    pub fn open(path: Option<&Path>) -> anyhow::Result<Arc<Self>> {
        let database = open::for_writing(path)?;
        let path = database.path.clone();
        Ok(Arc::new(Self {
            path,
            idle_readers: Mutex::default(),
            slow_readers: Semaphore::new(SLOW_READERS),
            writer: Writer::spawn(database)?,
        }))
    }

    /// Queues `change` at once, so it is made even if the future is dropped.
    pub fn write<T, F>(&self, change: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Transaction) -> Result<T> + Send + 'static,
    {
        self.writer.submit(change, Commit::Shared)
    }

    /// Deletes sessions, and returns how many traces went with them.
    pub async fn delete_sessions(&self, uids: &[String]) -> Result<usize> {
        match self.delete_together(uids.to_vec()).await {
            Err(error) if error.is_damage() => {}
            deleted => return deleted,
        }
        let mut traces = 0;
        for uid in uids {
            match self.delete_together(vec![uid.clone()]).await {
                // Rows on a damaged page cannot be deleted, so they stay behind.
                Err(error) if error.is_damage() => {
                    let uid = uid.clone();
                    let forget = move |database: &mut Transaction| database.forget_session(&uid);
                    self.writer.submit(forget, Commit::Alone).await?;
                }
                deleted => traces += deleted?,
            }
        }
        Ok(traces)
    }

    async fn delete_together(&self, uids: Vec<String>) -> Result<usize> {
        let delete = move |database: &mut Transaction| {
            uids.iter().map(|uid| database.delete_session(uid)).sum()
        };
        self.writer.submit(delete, Commit::Alone).await
    }

    /// Runs a query on the calling thread. Use it for look-ups by key, which cost less than a
    /// change of thread.
    pub fn look_up<T>(&self, query: impl FnOnce(Reader) -> Result<T>) -> Result<T> {
        let idle = self.idle_readers.lock().pop();
        let connection = match idle {
            Some(connection) => connection,
            None => open::for_reading(&self.path)?,
        };

        let result = query(Reader::new(&connection));

        let mut idle = self.idle_readers.lock();
        if idle.len() < IDLE_READERS {
            idle.push(connection);
        }
        result
    }

    /// Runs a query that may take a while, on a thread that is allowed to block.
    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        query: impl FnOnce(Reader) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _turn = self.slow_readers.acquire().await;
        let store = Arc::clone(self);
        tokio::task::spawn_blocking(move || store.look_up(query))
            .await
            .map_err(|_| StoreError::Closed)?
    }

    /// Commits what is queued and releases the file.
    pub async fn close(&self) {
        // The writer must close last, since only it can fold the log into the database.
        self.idle_readers.lock().clear();
        self.writer.stop().await;
    }
}

/// Reads a database that a gateway may be writing to.
pub(crate) fn inspect<T>(
    path: &Path,
    query: impl FnOnce(Reader) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let connection = open::for_inspection(path)?;
    query(Reader::new(&connection))
}

#[cfg(test)]
mod tests;
