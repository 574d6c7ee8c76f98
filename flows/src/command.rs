//! Agents and evaluators that are programs, started once for each rollout.

mod length;
mod line;
mod process;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use rllm_common::open_files;
use rllm_common::process::scratch_folder;
use rllm_trainer_core::internal::Prompts;
use rllm_trainer_core::internal::room::Readers;
use rllm_trainer_core::{
    AgentConfig, AgentFlow, Episode, EvalOutput, Evaluator, GroupEvaluator, Retry, Task,
    async_trait,
};
use tokio::process::Command;

use self::line::CommandLine;
use crate::evaluator_input::{self, EvaluatorInput};
use crate::{episode, variables, verdict};

const TASK_FILE: &str = "task.json";
const EPISODE_FILE: &str = "episode.json";
/// An instruction up to this long is taken to fit in a command line.
const SHORT_INSTRUCTION_BYTES: usize = 4 << 10;

pub(crate) struct CommandAgent {
    line: CommandLine,
    /// The length of the longest instruction that is known to fit in the command line.
    longest_fitting: AtomicUsize,
    readers: Readers,
}

impl CommandAgent {
    pub fn new(line: &str) -> Result<Self> {
        let line = CommandLine::parse(line)?;
        Ok(Self {
            line,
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
        command.env("RLLM_EPISODE_FILE", scratch.join(EPISODE_FILE));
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
    fn prepare_input(&self, task: &Task, task_file: &Path) -> Result<Vec<u8>> {
        let mut json = serde_json::to_vec(task)?;
        json.push(b'\n');
        if self.line.mentions("{task_file}") {
            std::fs::write(task_file, json)?;
            return Ok(Vec::new());
        }
        if self.line.mentions("{instruction}") {
            return Ok(Vec::new());
        }
        Ok(json)
    }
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

    async fn run(&self, task: &Task, config: &AgentConfig) -> Result<Episode> {
        let scratch = Arc::new(scratch_folder().context("cannot make its temporary folder")?);
        let input = self.prepare_input(task, &scratch.path().join(TASK_FILE))?;
        let command = self.command(&task.text(), scratch.path(), config);
        let output =
            process::run(command, std::iter::once(input), Some(Arc::clone(&scratch))).await?;

        let mut episode = episode::read(&scratch.path().join(EPISODE_FILE), &self.readers)
            .await
            .map_err(retry_if_out_of_files)
            .context("cannot read the episode that it wrote to RLLM_EPISODE_FILE")?;
        // Stdout is never parsed: it is usually the model's own text, and the model must not be
        // able to score itself.
        let printed = output.text.trim();
        if episode.answer().is_none() && !printed.is_empty() {
            episode.artifacts.insert("answer".into(), printed.into());
        }
        if output.dropped_bytes > 0 {
            episode
                .metadata
                .insert("stdout_bytes_dropped".into(), output.dropped_bytes.into());
        }
        Ok(episode)
    }
}

/// An episode that the trainer could not open for want of files is no fault of the model.
fn retry_if_out_of_files(error: anyhow::Error) -> anyhow::Error {
    if error.downcast_ref().is_some_and(open_files::is_shortage) {
        return error.context(Retry);
    }
    error
}

/// An evaluator keeps the user's environment, so a judge's calls go to the user's own provider.
pub(crate) struct CommandEvaluator {
    line: CommandLine,
}

impl CommandEvaluator {
    pub fn new(line: &str) -> Result<Self> {
        let line = CommandLine::parse(line)?;
        Ok(Self { line })
    }
}

#[async_trait]
impl Evaluator for CommandEvaluator {
    async fn evaluate(&self, task: &Task, episode: &Episode) -> Result<EvalOutput> {
        self.judge(EvaluatorInput::new(task, episode)).await
    }

    async fn evaluate_compact(
        &self,
        episode: &Episode,
        prompts: &Arc<Prompts>,
    ) -> Result<EvalOutput> {
        self.judge(EvaluatorInput::with_prompts(episode, prompts))
            .await
    }
}

impl CommandEvaluator {
    async fn judge(&self, input: EvaluatorInput) -> Result<EvalOutput> {
        let line = input.chunks().chain([b"\n".to_vec()]);
        let output = process::run(self.line.command(&[]), line, None).await?;
        let (printed, verdict) = split_verdict(&output.text);
        let mut score = verdict::parse(verdict)?;
        verdict::keep_printed(&mut score, &format!("{printed}\n{}", output.stderr));
        Ok(score)
    }
}

#[async_trait]
impl GroupEvaluator for CommandEvaluator {
    async fn evaluate_group(&self, task: &Task, episodes: &[&Episode]) -> Result<Vec<EvalOutput>> {
        let line = format!("{}\n", evaluator_input::of_group(task, episodes));
        let input = std::iter::once(line.into_bytes());
        let output = process::run(self.line.command(&[]), input, None).await?;
        let (printed, verdicts) = split_verdict(&output.text);
        let mut scores = verdict::parse_list(verdicts)?;
        for score in &mut scores {
            verdict::keep_printed(score, &format!("{printed}\n{}", output.stderr));
        }
        Ok(scores)
    }
}

/// Splits what an evaluator printed first from its verdict. That is the last line, or the last
/// object or list if that was printed over several lines.
fn split_verdict(stdout: &str) -> (&str, &str) {
    let stdout = stdout.trim_end();
    let opening = match stdout.lines().next_back() {
        Some("}") => "\n{",
        Some("]") => "\n[",
        _ => "\n",
    };
    stdout.split_at(stdout.rfind(opening).unwrap_or(0))
}
