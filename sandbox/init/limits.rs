//! Kills a sandbox's processes once they pass a limit. It measures them, since cgroups need root.

use std::io::Result;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::children::Process;
use crate::messages::Start;
use crate::system::{self, RLIMIT_FSIZE, RLIMIT_NPROC, SIGKILL};
use crate::{children, folders};

const INTERVAL: Duration = Duration::from_millis(100);
/// A measurement is followed by a pause this many times as long, so a large folder costs little.
const PAUSE_FACTOR: u32 = 10;
/// An empty file takes an inode, so it counts as this much.
const SMALLEST_FILE_BYTES: u64 = 4 << 10;

struct Breaches {
    count: u64,
    last: String,
}

static BREACHES: Mutex<Breaches> = Mutex::new(Breaches {
    count: 0,
    last: String::new(),
});

/// Counts the times that a limit has been passed.
pub fn breaches() -> u64 {
    BREACHES
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .count
}

/// Says which limit was passed, if there have been more breaches than `count`.
pub fn breach_since(count: u64) -> Option<String> {
    let breaches = BREACHES.lock().unwrap_or_else(PoisonError::into_inner);
    (breaches.count > count).then(|| breaches.last.clone())
}

/// Has the kernel stop what could do harm between two measurements.
pub fn apply(start: &Start, command: &mut Command) {
    if start.max_disk_bytes > 0 {
        system::limit(command, RLIMIT_FSIZE, start.max_disk_bytes);
    }
    if start.max_processes > 0 && start.has_own_users {
        system::limit(command, RLIMIT_NPROC, 2 * start.max_processes + 64);
    }
}

pub fn watch(start: Arc<Start>) -> Result<()> {
    if start.max_memory_bytes > 0 || start.max_processes > 0 {
        let start = Arc::clone(&start);
        system::spawn(move || enforce(|| check_processes(&start), 1))?;
    }
    if start.max_disk_bytes > 0 {
        system::spawn(move || enforce(|| check_disk(&start), PAUSE_FACTOR))?;
    }
    Ok(())
}

/// `check` names the limit that is passed, if one is.
fn enforce(check: impl Fn() -> Option<String>, pause_factor: u32) {
    loop {
        let began = Instant::now();
        if system::has_children()
            && let Some(limit) = check()
        {
            let mut breaches = BREACHES.lock().unwrap_or_else(PoisonError::into_inner);
            breaches.count += 1;
            breaches.last =
                format!("The sandbox passed its limit of {limit}, so its processes were killed.");
            children::signal_all(SIGKILL);
        }
        std::thread::sleep(INTERVAL.max(began.elapsed() * pause_factor));
    }
}

fn check_processes(start: &Start) -> Option<String> {
    let processes = children::descendants();
    let threads: u64 = processes.iter().map(|process| process.threads).sum();
    if start.max_processes > 0 && threads > start.max_processes {
        return Some(format!("{} processes and threads", start.max_processes));
    }
    let memory: u64 = processes.iter().map(|process| process.memory_bytes).sum();
    // That is quick, but counts a page once for each fork that shares it.
    let exact = || processes.iter().map(Process::share_of_memory).sum::<u64>();
    let most = start.max_memory_bytes;
    if most > 0 && memory > most && exact() > most {
        return Some(format!("{} MiB of memory", start.max_memory_bytes >> 20));
    }
    None
}

fn check_disk(start: &Start) -> Option<String> {
    let mut bytes = 0;
    folders::survey(&start.writable_folders, |_, found| {
        bytes += (found.blocks() * 512).max(SMALLEST_FILE_BYTES);
        bytes <= start.max_disk_bytes
    });
    (bytes > start.max_disk_bytes).then(|| format!("{} MiB of files", start.max_disk_bytes >> 20))
}
