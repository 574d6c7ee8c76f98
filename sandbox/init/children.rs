//! Starts, reaps and ends all of the sandbox's other processes.

use std::collections::BTreeMap;
use std::io::Result;
use std::process::{Child, Command};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::system::{self, SIGKILL, SIGTERM};

/// A process that is stuck in the kernel outlasts SIGKILL, and is given up on after this long.
const KILL_LIMIT: Duration = Duration::from_secs(30);

/// Who waits for which child. Its lock keeps a child from being reaped while it is being started.
static WAITERS: Mutex<BTreeMap<u32, Sender<i32>>> = Mutex::new(BTreeMap::new());
static STARTED: Condvar = Condvar::new();

/// One of the sandbox's processes.
pub struct Process {
    pub id: i32,
    pub threads: u64,
    /// The memory that no file backs.
    pub memory_bytes: u64,
}

impl Process {
    /// Its memory, with each shared page divided among those who share it, if that can be read.
    pub fn share_of_memory(&self) -> u64 {
        match std::fs::read_to_string(format!("/proc/{}/smaps_rollup", self.id)) {
            Ok(sums) => (field(&sums, "Pss_Anon:") + field(&sums, "Pss_Shmem:")) << 10,
            Err(_) => self.memory_bytes,
        }
    }
}

fn waiters() -> MutexGuard<'static, BTreeMap<u32, Sender<i32>>> {
    WAITERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the command, and returns it with the channel on which its status will come.
pub fn start(command: &mut Command) -> Result<(Child, Receiver<i32>)> {
    let mut waiters = waiters();
    let child = command.spawn()?;
    let (sender, status) = channel();
    waiters.insert(child.id(), sender);
    STARTED.notify_one();
    Ok((child, status))
}

/// Reaps commands and orphans, for ever.
pub fn reap() {
    loop {
        system::wait_for_exit();
        let mut waiters = waiters();
        while let Some((id, status)) = system::reap_one() {
            if let Some(waiter) = waiters.remove(&id) {
                let _ = waiter.send(status);
            }
        }
        if !system::has_children() {
            drop(STARTED.wait(waiters));
        }
    }
}

/// Ends every other process. Returns whether they are gone.
pub fn end_all(grace: Duration) -> bool {
    let kill_at = Instant::now() + grace;
    if system::has_children() && !grace.is_zero() {
        signal_all(SIGTERM);
    }
    while system::has_children() {
        if Instant::now() > kill_at + KILL_LIMIT {
            return false;
        }
        if Instant::now() >= kill_at {
            signal_all(SIGKILL);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}

pub fn signal_all(signal: i32) {
    // Only as the first process of a namespace may we mean all that we can reach.
    if std::process::id() == 1 {
        system::kill(-1, signal);
        return;
    }
    for process in descendants() {
        system::kill(process.id, signal);
    }
}

pub fn descendants() -> Vec<Process> {
    let mut by_parent: BTreeMap<u64, Vec<Process>> = BTreeMap::new();
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Ok(id) = entry.file_name().to_string_lossy().parse() else {
            continue;
        };
        // A process chooses its name, which need not be UTF-8.
        let status = std::fs::read(entry.path().join("status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let process = Process {
            id,
            threads: field(&status, "Threads:"),
            memory_bytes: (field(&status, "RssAnon:") + field(&status, "RssShmem:")) << 10,
        };
        by_parent
            .entry(field(&status, "PPid:"))
            .or_default()
            .push(process);
    }

    let mut found = Vec::new();
    let mut parents = vec![u64::from(std::process::id())];
    while let Some(parent) = parents.pop() {
        for child in by_parent.remove(&parent).unwrap_or_default() {
            parents.push(child.id as u64);
            found.push(child);
        }
    }
    found
}

fn field(status: &str, name: &str) -> u64 {
    let value = status.lines().find_map(|line| line.strip_prefix(name));
    let number = value.and_then(|value| value.split_whitespace().next());
    number.and_then(|number| number.parse().ok()).unwrap_or(0)
}
