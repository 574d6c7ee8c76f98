//! Gives libtorch as many threads as there are cores to spare.
//!
//! Its threads meet after every operation, so one that loses its core to an agent stalls all
//! the others.

use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(200);
/// The unit of the times in `/proc`.
const TICKS_PER_SECOND: f64 = 100.0;

pub(crate) struct Threads {
    most: i32,
    last: Option<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    spare_ticks: u64,
}

impl Reading {
    fn now() -> Option<Self> {
        Some(Self {
            at: Instant::now(),
            spare_ticks: spare_ticks()?,
        })
    }
}

impl Threads {
    /// Never uses more threads than libtorch would by itself, which `OMP_NUM_THREADS` sets.
    pub fn new() -> Self {
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            most: tch::get_num_threads().min(allowed as i32).max(1),
            last: None,
        }
    }

    /// Runs `wait`, and leaves its time out of the count. What agents do while the model is idle,
    /// such as sending a step's first calls, says nothing of the cores that the model will have.
    pub fn while_idle<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let before = Reading::now();
        let result = wait();
        if let (Some(last), Some(before), Some(after)) = (&mut self.last, before, Reading::now()) {
            last.at += after.at - before.at;
            last.spare_ticks += after.spare_ticks.saturating_sub(before.spare_ticks);
        }
        result
    }

    /// Adjusts the number of threads. Call it between passes, on the thread that runs the model.
    pub fn adapt(&mut self) {
        if self.last.is_some_and(|last| last.at.elapsed() < INTERVAL) {
            return;
        }
        let Some(reading) = Reading::now() else {
            return;
        };
        let Some(earlier) = self.last.replace(reading) else {
            return;
        };

        let spare_ticks = reading.spare_ticks.saturating_sub(earlier.spare_ticks);
        let spare_seconds = spare_ticks as f64 / TICKS_PER_SECOND;
        let spare_cores = spare_seconds / earlier.at.elapsed().as_secs_f64();
        // A core counts if at least 60% of it was spare.
        let threads = ((spare_cores + 0.4) as i32).clamp(1, self.most);
        if threads != tch::get_num_threads() {
            tch::set_num_threads(threads);
        }
    }
}

/// Returns the CPU time that has gone to this process or to nobody, or `None` without `/proc`.
fn spare_ticks() -> Option<u64> {
    let system = std::fs::read_to_string("/proc/stat").ok()?;
    let idle_and_iowait = sum_of_two_fields(&system, 4)?;

    let process = std::fs::read_to_string("/proc/self/stat").ok()?;
    // The program's name stands in parentheses, and may contain spaces.
    let (_, after_name) = process.rsplit_once(')')?;
    let user_and_kernel = sum_of_two_fields(after_name, 11)?;
    Some(idle_and_iowait + user_and_kernel)
}

fn sum_of_two_fields(text: &str, first: usize) -> Option<u64> {
    let fields = text.split_whitespace().skip(first).take(2);
    fields.map(|field| field.parse::<u64>().ok()).sum()
}
