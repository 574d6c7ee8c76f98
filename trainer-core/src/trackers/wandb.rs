//! Logs to W&B through its Python library, since its protocol is not public.

use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use rllm_common::process::Program;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::{Ending, Line, RunInfo, Tracker};

const SENDER: &str = include_str!("send_to_wandb.py");
/// A folder `wandb` in the working directory would pass for the library, but has no file.
const FINDS_LIBRARY: &str = "import importlib.util as util; assert util.find_spec('wandb').origin";

pub(super) struct Wandb {
    run: RunInfo,
    python: Vec<String>,
    /// It is started again after a failure.
    sender: Option<Sender>,
}

struct Sender {
    connection: BufReader<UnixStream>,
    _program: Program,
}

fn python_running(code: &str, python: &[String]) -> Result<Command> {
    let (program, arguments) = python.split_first().context("`python.program` is empty")?;
    let mut command = Command::new(program);
    command.args(arguments).args(["-c", code]);
    Ok(command)
}

pub(super) async fn check(python: &[String]) -> Result<()> {
    let found = tokio::process::Command::from(python_running(FINDS_LIBRARY, python)?)
        .output()
        .await;
    ensure!(
        found.is_ok_and(|output| output.status.success()),
        "`logger: [wandb]` needs a Python that has the package `wandb` (`python.program`)"
    );
    Ok(())
}

impl Wandb {
    pub fn new(run: RunInfo, python: &[String]) -> Self {
        Self {
            run,
            python: python.to_vec(),
            sender: None,
        }
    }

    async fn start(&self) -> Result<Sender> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let mut command = python_running(SENDER, &self.python)?;
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        ours.set_nonblocking(true)?;
        let mut sender = Sender {
            connection: BufReader::new(UnixStream::from_std(ours)?),
            _program: Program::start(command, None)?,
        };
        let run = &self.run;
        let folder = run.folder.to_string_lossy();
        sender.tell(json!({"id": run.id, "project": run.project, "name": run.name, "dir": folder, "config": run.settings})).await?;
        Ok(sender)
    }

    async fn tell(&mut self, message: Value) -> Result<()> {
        let mut sender = match self.sender.take() {
            Some(sender) => sender,
            None => self.start().await?,
        };
        sender.tell(message).await?;
        self.sender = Some(sender);
        Ok(())
    }
}

impl Sender {
    /// Sends a line, and waits for the one that says that it was taken.
    async fn tell(&mut self, message: Value) -> Result<()> {
        self.connection
            .write_all(format!("{message}\n").as_bytes())
            .await?;
        let mut reply = String::new();
        ensure!(
            self.connection.read_line(&mut reply).await? > 0,
            "its Python has ended"
        );
        ensure!(reply == "\n", "{}", reply.trim());
        Ok(())
    }
}

#[async_trait]
impl Tracker for Wandb {
    async fn send(&mut self, line: &Line) -> Result<()> {
        self.tell(json!({"metrics": line})).await
    }

    async fn end(&mut self, ending: Ending) -> Result<()> {
        self.tell(json!({"exit_code": i32::from(!matches!(ending, Ending::Finished))}))
            .await
    }
}
