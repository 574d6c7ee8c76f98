//! The Python process that holds a function, and gives each connection a worker.
//!
//! `python/rllm_train/_server.py` is its code.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rllm_common::process::{Program, scratch_folder};

use super::package;
use crate::variables;

/// `AgentTrainer` starts its own servers, and names the folder of their sockets here.
const SERVERS_VARIABLE: &str = "RLLM_PYTHON_SERVERS";
pub(crate) const REASONING_GYM_SCORER: &str = "rllm_train._reasoning_gym:score";
/// Python puts the working directory on its path, where a user's `json.py` would hide the real one.
const STARTER: &str = "import sys; sys.path[0] = sys.argv.pop(1); \
                       from rllm_train._server import main; sys.path.insert(1, ''); main()";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Agent,
    Evaluator,
    GroupEvaluator,
}

pub(super) struct Server {
    pub socket: PathBuf,
    /// It is `None` if the caller runs the server.
    pub program: Option<Program>,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Agent => "agent",
            Self::Evaluator => "evaluator",
            Self::GroupEvaluator => "group_evaluator",
        }
    }
}

/// Whether `spec` stands for a function that was given to Python's `AgentTrainer`.
pub(super) fn is_served_by_caller(spec: &str) -> bool {
    spec.starts_with("<python ")
}

impl Server {
    pub fn start(role: Role, spec: &str, python: &[String]) -> Result<Self> {
        if is_served_by_caller(spec) {
            let Some(folder) = std::env::var_os(SERVERS_VARIABLE) else {
                bail!(
                    "it was given to `AgentTrainer`, so go on with `train(resume=True)` in Python"
                );
            };
            return Ok(Self {
                socket: PathBuf::from(folder).join(role.name()),
                program: None,
            });
        }

        let folder = scratch_folder().context("cannot make a temporary folder")?;
        package::unpack(folder.path())?;
        let socket = folder.path().join("socket");
        let listener = UnixListener::bind(&socket)
            .with_context(|| format!("cannot listen at {}", socket.display()))?;

        let (program, arguments) = python.split_first().context("`python.program` is empty")?;
        let mut command = Command::new(program);
        command
            .args(arguments)
            .args(["-c", STARTER])
            .arg(folder.path());
        command
            .args([role.name(), spec])
            .stdin(OwnedFd::from(listener));
        // It makes each task again, and must go through sets in the same order as the first time.
        if spec == REASONING_GYM_SCORER {
            command.env("PYTHONHASHSEED", "0");
        }
        if role == Role::Agent {
            variables::apply(&variables::before_any_rollout(), &mut command);
        }
        let started = Program::start(command, Some(Arc::new(folder)));
        let started =
            started.with_context(|| format!("cannot start `{program}` (`python.program`)"))?;
        Ok(Self {
            socket,
            program: Some(started),
        })
    }
}
