//! Checks that the limit on open files allows the rollouts that a run will have at once.

use anyhow::{Result, ensure};
use rllm_common::net::raise_open_file_limit;
use rllm_common::open_files::raise_limit;

use crate::config::TrainConfig;

/// The database, the logs, the datasets and the runtime take fewer than this.
const FILES_OF_A_RUN: u64 = 64;
/// A command has two pipes and a connection to the gateway. The trainer's own connection for the
/// session has both its ends here.
const FILES_OF_A_ROLLOUT: u64 = 6;
/// A sandbox adds a log, two listeners, and both ends of the connection that passes calls on.
const FILES_OF_A_SANDBOX: u64 = 6;

/// Checks the limit for a pass of `rollouts`, of which not all may run at once.
pub(super) fn check(config: &TrainConfig, rollouts: usize) -> Result<()> {
    let at_once = rollouts.min(config.workflow.n_parallel_tasks) as u64;
    // A call to an inference server has a connection of its own.
    let mut each = FILES_OF_A_ROLLOUT + u64::from(!config.inference.servers.is_empty());
    if config.sandbox.kind.is_some() {
        each += FILES_OF_A_SANDBOX;
    }
    let needed = FILES_OF_A_RUN + each * at_once;

    raise_open_file_limit();
    let limit = raise_limit(needed);
    let possible = limit.saturating_sub(FILES_OF_A_RUN) / each;
    let other_fix = match possible {
        0 => String::new(),
        _ => format!(", or set `workflow.n_parallel_tasks={possible}`"),
    };
    ensure!(
        limit >= needed,
        "{at_once} rollouts at once need {needed} open files, but the hard limit is {limit} \
         (`ulimit -Hn`). Raise it{other_fix}"
    );
    Ok(())
}
