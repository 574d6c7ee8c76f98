//! An agent that is a program. It runs in the rollout's sandbox, if there is one.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use rllm_common::open_files;
use rllm_common::process::scratch_folder;
use rllm_sandbox::{Output, Sandbox};
use rllm_trainer_core::config::{SandboxConfig, SandboxKind};
use rllm_trainer_core::internal::AgentForm;
use rllm_trainer_core::internal::room::Readers;
use rllm_trainer_core::{AgentConfig, AgentFlow, Episode, Retry, Task, async_trait};
use tokio::process::Command;

use super::{CommandLine, length, process};
use crate::{episode, variables};

const TASK_FILE: &str = "task.json";
const EPISODE_FILE: &str = "episode.json";
const EPISODE_VARIABLE: &str = "RLLM_EPISODE_FILE";
const UNREADABLE: &str = "cannot read the episode that it wrote to RLLM_EPISODE_FILE";
/// An instruction up to this long is taken to fit in a command line.
const SHORT_INSTRUCTION_BYTES: usize = 4 << 10;

pub(crate) struct CommandAgent {
    line: CommandLine,
    /// What it needs of this machine in a sandbox.
    files: Vec<PathBuf>,
    /// The length of the longest instruction that is known to fit in the command line.
    longest_fitting: AtomicUsize,
    readers: Readers,
}

impl CommandAgent {
    pub fn new(line: &str, sandbox: &SandboxConfig) -> Result<Self> {
        let has_image = matches!(
            sandbox.kind,
            Some(SandboxKind::Podman | SandboxKind::Docker)
        );
        let mut line = if has_image {
            CommandLine::split(line)?
        } else {
            CommandLine::parse(line)?
        };
        let mut files = Vec::new();
        match sandbox.kind {
            Some(_) => files = line.anchor_for_agent(&sandbox.read_only, has_image),
            None => line.check_needs_no_sandbox()?,
        }
        Ok(Self {
            line,
            files,
            longest_fitting: AtomicUsize::new(SHORT_INSTRUCTION_BYTES),
            readers: Readers::default(),
        })
    }

    fn command(&self, instruction: &str, scratch: &Path, config: &AgentConfig) -> Command {
        let mut command = self.line.command(&[
            ("{instruction}", instruction),
            ("{task_file}", &scratch.join(TASK_FILE).to_string_lossy()),
            ("{base_url}", &config.base_url),
        ]);
        command.env(EPISODE_VARIABLE, scratch.join(EPISODE_FILE));
        variables::apply(&variables::for_agent(config), command.as_std_mut());
        command
    }

    fn check_instruction(&self, instruction: &str) -> Result<()> {
        ensure!(!instruction.contains('\0'), "it holds a NUL character");
        let bytes = instruction.len();
        if bytes <= self.longest_fitting.load(Ordering::Relaxed) {
            return Ok(());
        }
        // These stand for a rollout's own values, and are a little longer.
        let mut config = AgentConfig::default();
        config.base_url = "x".repeat(200);
        let scratch = std::env::temp_dir().join("x".repeat(40));
        ensure!(
            !length::is_too_long(self.command(instruction, &scratch, &config).as_std()),
            "its {bytes} bytes make the command line too long"
        );
        self.longest_fitting.fetch_max(bytes, Ordering::Relaxed);
        Ok(())
    }

    /// Returns the program's stdin. That is the task, unless the command line takes it another way.
    fn input(&self, task: &Task) -> Result<Vec<u8>> {
        if self.line.mentions("{task_file}") || self.line.mentions("{instruction}") {
            return Ok(Vec::new());
        }
        task_line(task)
    }

    async fn run_here(&self, task: &Task, config: &AgentConfig) -> Result<Episode> {
        let scratch = Arc::new(scratch_folder().context("cannot make its temporary folder")?);
        if self.line.mentions("{task_file}") {
            std::fs::write(scratch.path().join(TASK_FILE), task_line(task)?)?;
        }
        let command = self.command(&task.text(), scratch.path(), config);
        let input = std::iter::once(self.input(task)?);
        let output = process::run(command, input, Some(Arc::clone(&scratch))).await?;
        let output = process::check_status(output)?;

        let episode = episode::read(&scratch.path().join(EPISODE_FILE), &self.readers).await;
        Ok(with_output(
            episode.map_err(retry_if_out_of_files).context(UNREADABLE)?,
            &output,
        ))
    }

    async fn run_in(
        &self,
        sandbox: &Sandbox,
        task: &Task,
        config: &AgentConfig,
    ) -> Result<Episode> {
        let mut task_file = String::new();
        if self.line.mentions("{task_file}") {
            task_file = sandbox.give(TASK_FILE, &task_line(task)?)?;
        }
        let mut command = rllm_sandbox::Command::new(self.line.words(&[
            ("{instruction}", &task.text()),
            ("{task_file}", &task_file),
            ("{base_url}", sandbox.base_url()),
            ("{workdir}", &sandbox.workdir()),
        ]));
        let episode_file = sandbox.temporary_file("rllm-episode.json");
        command.variables = variables::for_agent_in(sandbox, config);
        command
            .variables
            .insert(EPISODE_VARIABLE.into(), Some(episode_file.clone()));
        command.input = self.input(task)?;
        let output = process::check_status(sandbox.run(command).await?)?;

        let episode = episode::read_in(sandbox, &episode_file, &self.readers).await;
        Ok(with_output(episode.context(UNREADABLE)?, &output))
    }
}

fn task_line(task: &Task) -> Result<Vec<u8>> {
    let mut json = serde_json::to_vec(task)?;
    json.push(b'\n');
    Ok(json)
}

/// Stdout is never parsed: it is usually the model's own text, and the model must not be able to
/// score itself.
fn with_output(mut episode: Episode, output: &Output) -> Episode {
    let printed = output.stdout.trim();
    if episode.answer().is_none() && !printed.is_empty() {
        episode.artifacts.insert("answer".into(), printed.into());
    }
    if output.dropped_bytes > 0 {
        episode
            .metadata
            .insert("stdout_bytes_dropped".into(), output.dropped_bytes.into());
    }
    episode
}

#[async_trait]
impl AgentFlow for CommandAgent {
    fn reads_only_the_instruction(&self) -> bool {
        self.line.mentions("{instruction}") && !self.line.mentions("{task_file}")
    }

    fn check(&self, task: &Task) -> Result<()> {
        if !self.line.mentions("{instruction}") {
            return Ok(());
        }
        self.check_instruction(&task.text()).with_context(|| {
            format!(
                "task {} cannot be passed as `{{instruction}}`, so give the agent `{{task_file}}` \
                 in its place",
                task.id
            )
        })
    }

    fn form(&self) -> AgentForm {
        AgentForm::Command(self.files.clone())
    }

    async fn run(&self, task: &Task, config: &AgentConfig) -> Result<Episode> {
        match &config.sandbox {
            Some(sandbox) => self.run_in(sandbox, task, config).await,
            None => self.run_here(task, config).await,
        }
    }
}

/// An episode that the trainer could not open for want of files is no fault of the model.
fn retry_if_out_of_files(error: anyhow::Error) -> anyhow::Error {
    if error.downcast_ref().is_some_and(open_files::is_shortage) {
        return error.context(Retry);
    }
    error
}
