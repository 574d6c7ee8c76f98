//! Evaluators that run tests in the rollout's sandbox, once the agent's processes are gone.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rllm_common::process::scratch_folder;
use rllm_sandbox::{Command, Lost, Output, Sandbox};
use rllm_trainer_core::config::SandboxKind;
use rllm_trainer_core::internal::{Prompts, harbor_task};
use rllm_trainer_core::{Episode, EvalOutput, Evaluator, Signal, Task, TrainConfig, async_trait};
use serde_json::json;

use crate::command::{CommandLine, process};
use crate::{variables, verdict};

const KEPT_OUTPUT_BYTES: usize = 16_000;
const SHARE_OF_DEADLINE: f64 = 0.8;

/// `exit-code:COMMAND` gives 1 if the command exits with 0, and otherwise 0.
pub(crate) struct ExitCode {
    line: CommandLine,
    /// The files of this machine that the line names. A sandbox gets copies among its tests.
    files: Vec<PathBuf>,
    tools: Vec<PathBuf>,
    timeout: Duration,
}

enum Ending {
    Exited(Output),
    /// What it had printed is kept where that is possible.
    TimedOut(Option<Output>),
    /// The program is one that the agent was to make.
    NotStarted(anyhow::Error),
}

impl ExitCode {
    pub fn new(line: &str, config: &TrainConfig) -> Result<Self> {
        // At the evaluator's own deadline the rollout would be left out, and tests that hang must earn 0.
        let workflow = &config.workflow;
        let seconds = workflow
            .test_timeout_s
            .min(SHARE_OF_DEADLINE * workflow.timeout_s);
        let mut evaluator = Self {
            line: CommandLine::split(line)?,
            files: Vec::new(),
            tools: Vec::new(),
            timeout: Duration::try_from_secs_f64(seconds).unwrap_or_default(),
        };
        let Some(kind) = config.sandbox.kind else {
            CommandLine::parse(line)?.check_needs_no_sandbox()?;
            return Ok(evaluator);
        };

        evaluator.files = evaluator.line.anchor_for_evaluator()?;
        let mut names = HashSet::new();
        for file in &evaluator.files {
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
        if kind == SandboxKind::Bubblewrap {
            evaluator.tools = evaluator.line.installations();
            evaluator
                .tools
                .retain(|tool| !evaluator.files.contains(tool));
        }
        Ok(evaluator)
    }

    async fn run_in(&self, sandbox: &Sandbox, task_json: &[u8]) -> Result<Ending> {
        let mut task_file = String::new();
        if self.line.mentions("{task_file}") {
            task_file = sandbox.give("graded.json", task_json)?;
        }
        sandbox.reveal_tests(&self.files).await?;
        let tests = sandbox.tests();
        let mut command = Command::new(self.line.words(&[
            ("{task_file}", &task_file),
            ("{tests}", &tests),
            ("{workdir}", &sandbox.workdir()),
        ]));
        for word in &mut command.words {
            self.point_at_copy(word, &tests);
        }
        let is_agents_own = command.words[0].starts_with("./");
        command.variables = variables::in_sandbox(sandbox, variables::withheld());
        command.variables.insert("RLLM_TESTS".into(), Some(tests));
        command.timeout = Some(self.timeout);
        match sandbox.run(command).await {
            Ok(output) if output.has_timed_out => Ok(Ending::TimedOut(Some(output))),
            Ok(output) => Ok(Ending::Exited(output)),
            Err(error) if is_agents_own && !error.is::<Lost>() => Ok(Ending::NotStarted(error)),
            Err(error) => Err(error),
        }
    }

    /// If a word is one of the evaluator's files, alone or as an option's value, names its copy.
    fn point_at_copy(&self, word: &mut String, tests: &str) {
        for file in &self.files {
            if let Some(option) = word.strip_suffix(&*file.to_string_lossy())
                && (option.is_empty() || option.ends_with('='))
            {
                *word = format!(
                    "{option}{tests}/{}",
                    file.file_name().unwrap_or_default().display()
                );
                return;
            }
        }
    }

    async fn run_here(&self, task_json: &[u8]) -> Result<Ending> {
        let scratch = Arc::new(scratch_folder()?);
        let task_file = scratch.path().join("graded.json");
        if self.line.mentions("{task_file}") {
            std::fs::write(&task_file, task_json)?;
        }
        let command = self
            .line
            .command(&[("{task_file}", &task_file.to_string_lossy())]);
        let running = process::run(command, std::iter::empty(), Some(scratch));
        match tokio::time::timeout(self.timeout, running).await {
            Ok(output) => output.map(Ending::Exited),
            Err(_) => Ok(Ending::TimedOut(None)),
        }
    }
}

#[async_trait]
impl Evaluator for ExitCode {
    async fn evaluate(&self, task: &Task, episode: &Episode) -> Result<EvalOutput> {
        let task_json = json!({"task": task, "answer": episode.answer()}).to_string();
        let ending = match &episode.sandbox {
            Some(sandbox) => self.run_in(sandbox, task_json.as_bytes()).await?,
            None => self.run_here(task_json.as_bytes()).await?,
        };
        let has_passed = matches!(&ending, Ending::Exited(output) if output.status.success());
        let mut score = EvalOutput::from(f64::from(has_passed));
        score.reason = Some(match &ending {
            Ending::Exited(output) => format!("it ended with {}", output.status),
            Ending::TimedOut(_) => format!(
                "it did not finish in {:?} (`workflow.test_timeout_s`)",
                self.timeout
            ),
            Ending::NotStarted(error) => format!("{error:#}"),
        });
        if let Ending::Exited(output) | Ending::TimedOut(Some(output)) = ending {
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

    fn tools(&self) -> Vec<PathBuf> {
        self.tools.clone()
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
