//! Waits out a full disk, for as long as `training.disk_timeout_s` allows.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Error, Result};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// A run that was asked to stop must say what is lost before a scheduler kills it.
const PATIENCE_AFTER_STOP: Duration = Duration::from_secs(10);

/// Whether a write failed for lack of room: on the disk, in a quota, or under `ulimit -f`.
pub(crate) fn is_full(error: &Error) -> bool {
    let mut causes = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    causes.any(|cause| {
        matches!(
            cause.kind(),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge
        )
    })
}

/// What all of a run's writes share.
#[derive(Default)]
pub(crate) struct Disk {
    patience: Duration,
    stop: CancellationToken,
    /// Counts the writes for which the run's own gateway had no room.
    refused_at_gateway: std::sync::OnceLock<Arc<AtomicU64>>,
    /// No write waits beyond this. It is set once the run is ending.
    last_chance: Mutex<Option<Instant>>,
    last_warning: Mutex<Option<Instant>>,
}

impl Disk {
    pub fn new(timeout_s: f64, stop: CancellationToken) -> Self {
        Self {
            patience: Duration::from_secs_f64(timeout_s),
            stop,
            ..Self::default()
        }
    }

    pub fn watch_gateway(&self, refused_writes: Arc<AtomicU64>) {
        self.refused_at_gateway.get_or_init(|| refused_writes);
    }

    pub fn refused_at_gateway(&self) -> u64 {
        self.refused_at_gateway
            .get()
            .map_or(0, |count| count.load(Ordering::Relaxed))
    }

    /// Does `work` until it finds room. An attempt that fails must leave nothing half done.
    pub async fn retry<T, F>(&self, mut work: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut wait = self.wait();
        loop {
            match work().await {
                Err(error) if is_full(&error) => wait.pause(error).await?,
                outcome => return outcome,
            }
        }
    }

    /// As [`Self::retry`], for work that is not async.
    pub async fn write<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        self.retry(|| std::future::ready(work())).await
    }

    pub fn wait(&self) -> Wait<'_> {
        Wait {
            disk: self,
            since: None,
            next_pause: FIRST_PAUSE,
        }
    }

    /// Once one write has waited in vain, the run is ending, and later ones get one attempt each.
    fn has_given_up(&self, waited: Duration) -> bool {
        let now = Instant::now();
        let mut last_chance = self.last_chance.lock();
        if waited >= self.patience {
            *last_chance = Some(now);
        } else if self.stop.is_cancelled() {
            last_chance.get_or_insert(now + PATIENCE_AFTER_STOP);
        }
        last_chance.is_some_and(|last_chance| now >= last_chance)
    }

    fn warn(&self, error: &Error) {
        let mut last_warning = self.last_warning.lock();
        if last_warning.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            *last_warning = Some(Instant::now());
            let seconds = self.patience.as_secs_f64();
            tracing::warn!("the disk is full; waiting up to {seconds} s for room: {error:#}");
        }
    }
}

/// The wait of one piece of work, which begins with its first failure.
pub(crate) struct Wait<'a> {
    disk: &'a Disk,
    since: Option<Instant>,
    next_pause: Duration,
}

impl Wait<'_> {
    /// Leaves out of the wait a time in which the disk may have had room.
    pub fn leave_out(&mut self, time: Duration) {
        if let Some(since) = &mut self.since {
            *since += time;
        }
    }

    /// Returns when the next attempt is due, or gives `error` back if the time is up.
    pub async fn pause(&mut self, error: Error) -> Result<()> {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if self.disk.has_given_up(waited) {
            return Err(error.context("the disk stayed full (see `training.disk_timeout_s`)"));
        }
        self.disk.warn(&error);
        tokio::time::sleep(self.next_pause).await;
        self.next_pause = LONGEST_PAUSE.min(self.next_pause * 2);
        Ok(())
    }
}
