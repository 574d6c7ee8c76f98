//! Evaluators that run tests in the rollout's sandbox, once the agent's processes are gone.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rllm_common::process::{scratch_folder, wait_for_cleanup};
use rllm_sandbox::{Command, Lost, Output, Sandbox};
use rllm_trainer_core::internal::{Prompts, harbor_task};
use rllm_trainer_core::{Episode, EvalOutput, Evaluator, Signal, Task, TrainConfig, async_trait};
use serde_json::json;

use crate::command::{CommandLine, process};
use crate::{variables, verdict};

const KEPT_OUTPUT_BYTES: usize = 16_000;

/// `exit-code:COMMAND` gives 1 if the command exits with 0, and otherwise 0.
pub(crate) struct ExitCode {
    line: CommandLine,
    /// The files of this machine that the line names. A sandbox gets copies among its tests.
    files: Vec<PathBuf>,
    timeout: Duration,
}

impl ExitCode {
    pub fn new(line: &str, config: &TrainConfig) -> Result<Self> {
        let timeout = Duration::from_secs_f64(config.workflow.test_timeout_s);
        if config.sandbox.kind.is_none() {
            let line = CommandLine::parse(line)?;
            for placeholder in ["{workdir}", "{tests}"] {
                ensure!(
                    !line.mentions(placeholder),
                    "`{placeholder}` needs --sandbox"
                );
            }
            return Ok(Self {
                line,
                files: Vec::new(),
                timeout,
            });
        }

        let mut line = CommandLine::split(line)?;
        let mut files = line.anchor_files();
        files.sort();
        files.dedup();
        let mut names = HashSet::new();
        for file in &files {
            ensure!(
                names.insert(file.file_name()),
                "it names two files like {}",
                file.display()
            );
            tracing::info!(
                "the evaluator's {} is copied into each sandbox once the agent is gone",
                file.display()
            );
        }
        Ok(Self {
            line,
            files,
            timeout,
        })
    }

    /// Returns `None` if the command could not be started through the agent's fault.
    async fn run_in(&self, sandbox: &Sandbox, task_json: &[u8]) -> Result<Option<Output>> {
        sandbox.reveal_tests(&self.files).await?;
        let mut task_file = String::new();
        if self.line.mentions("{task_file}") {
            task_file = sandbox.give("graded.json", task_json)?;
        }
        let tests = sandbox.tests();
        let mut command = Command::new(self.line.words(&[
            ("{task_file}", &task_file),
            ("{tests}", &tests),
            ("{workdir}", &sandbox.workdir()),
        ]));
        for word in &mut command.words {
            if let Some(name) = self
                .files
                .iter()
                .find(|it| *it == Path::new(word))
                .and_then(|it| it.file_name())
            {
                *word = format!("{tests}/{}", name.display());
            }
        }
        let is_agents_own = command.words[0].starts_with("./");
        command.variables = variables::in_sandbox(sandbox, variables::withheld());
        command.variables.insert("RLLM_TESTS".into(), Some(tests));
        command.timeout = Some(self.timeout);
        match sandbox.run(command).await {
            Err(error) if is_agents_own && !error.is::<Lost>() => Ok(None),
            output => output.map(Some),
        }
    }

    /// Returns `None` at the timeout.
    async fn run_here(&self, task_json: &[u8]) -> Result<Option<Output>> {
        let scratch = Arc::new(scratch_folder()?);
        let task_file = scratch.path().join("graded.json");
        if self.line.mentions("{task_file}") {
            std::fs::write(&task_file, task_json)?;
        }
        let command = self
            .line
            .command(&[("{task_file}", &task_file.to_string_lossy())]);
        let running = process::run(command, std::iter::empty(), Some(scratch));
        let Ok(output) = tokio::time::timeout(self.timeout, running).await else {
            wait_for_cleanup().await;
            return Ok(None);
        };
        output.map(Some)
    }
}

#[async_trait]
impl Evaluator for ExitCode {
    async fn evaluate(&self, task: &Task, episode: &Episode) -> Result<EvalOutput> {
        let task_json = json!({"task": task, "answer": episode.answer()}).to_string();
        let output = match &episode.sandbox {
            Some(sandbox) => self.run_in(sandbox, task_json.as_bytes()).await?,
            None => self.run_here(task_json.as_bytes()).await?,
        };
        let has_passed = output
            .as_ref()
            .is_some_and(|output| output.status.success());
        let mut score = EvalOutput::from(f64::from(has_passed));
        score.reason = Some(match &output {
            Some(output) if !output.has_timed_out => format!("it ended with {}", output.status),
            None if episode.sandbox.is_some() => format!("{} cannot be run", self.line.program()),
            _ => format!(
                "it did not finish in {:?} (`workflow.test_timeout_s`)",
                self.timeout
            ),
        });
        if let Some(output) = output {
            verdict::keep_printed(&mut score, &output.tail(KEPT_OUTPUT_BYTES));
        }
        Ok(score)
    }

    async fn evaluate_compact(&self, episode: &Episode, _: &Arc<Prompts>) -> Result<EvalOutput> {
        self.evaluate(&episode.task, episode).await
    }

    fn files(&self) -> Vec<PathBuf> {
        self.files.clone()
    }

    fn runs_in_sandbox(&self) -> bool {
        true
    }
}

/// `harbor` gives the reward that a Harbor task's own tests write.
pub(crate) struct HarborTests;

const NOT_HARBOR: &str = "the evaluator `harbor` needs a folder of Harbor tasks as its dataset";

#[async_trait]
impl Evaluator for HarborTests {
    async fn evaluate(&self, task: &Task, episode: &Episode) -> Result<EvalOutput> {
        let sandbox = episode
            .sandbox
            .as_ref()
            .context("the rollout has no sandbox")?;
        let grade = harbor_task(task)?
            .context(NOT_HARBOR)?
            .grade(sandbox)
            .await?;
        let mut score = EvalOutput::from(grade.reward);
        score.is_correct = Some(grade.reward >= 1.0);
        for (name, value) in grade.others {
            score.signals.push(Signal::new(name, value));
        }
        verdict::keep_printed(&mut score, &grade.output);
        Ok(score)
    }

    async fn evaluate_compact(&self, episode: &Episode, _: &Arc<Prompts>) -> Result<EvalOutput> {
        self.evaluate(&episode.task, episode).await
    }

    fn check(&self, task: &Task) -> Result<()> {
        harbor_task(task)?.context(NOT_HARBOR).map(drop)
    }

    fn runs_in_sandbox(&self) -> bool {
        true
    }
}
