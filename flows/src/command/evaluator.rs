//! An evaluator that is a program. It is trusted, and runs outside any sandbox.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use rllm_trainer_core::internal::Prompts;
use rllm_trainer_core::{Episode, EvalOutput, Evaluator, GroupEvaluator, Task, async_trait};

use super::{CommandLine, process};
use crate::evaluator_input::{self, EvaluatorInput};
use crate::{variables, verdict};

/// An evaluator keeps the user's environment, so a judge's calls go to the user's own provider.
pub(crate) struct CommandEvaluator {
    line: CommandLine,
    files: Vec<PathBuf>,
}

impl CommandEvaluator {
    /// With `has_sandbox`, it will start in each rollout's folder.
    pub fn new(line: &str, has_sandbox: bool) -> Result<Self> {
        let mut line = CommandLine::parse(line)?;
        let mut files = Vec::new();
        if has_sandbox {
            files = line.anchor_for_evaluator()?;
        } else {
            line.check_needs_no_sandbox()?;
        }
        Ok(Self { line, files })
    }
}

#[async_trait]
impl Evaluator for CommandEvaluator {
    async fn evaluate(&self, task: &Task, episode: &Episode) -> Result<EvalOutput> {
        self.judge(
            EvaluatorInput::new(task, episode),
            episode.workdir.as_deref(),
        )
        .await
    }

    async fn evaluate_compact(
        &self,
        episode: &Episode,
        prompts: &Arc<Prompts>,
    ) -> Result<EvalOutput> {
        self.judge(
            EvaluatorInput::with_prompts(episode, prompts),
            episode.workdir.as_deref(),
        )
        .await
    }

    fn files(&self) -> Vec<PathBuf> {
        self.files.clone()
    }
}

impl CommandEvaluator {
    async fn judge(&self, input: EvaluatorInput, workdir: Option<&Path>) -> Result<EvalOutput> {
        let folder = workdir.map(Path::to_string_lossy).unwrap_or_default();
        let mut command = self.line.command(&[("{workdir}", &folder)]);
        if let Some(workdir) = workdir {
            command
                .current_dir(workdir)
                .env("PWD", workdir)
                .env(variables::WORKDIR, workdir);
            // Python would otherwise take its modules from the agent's folder.
            if self
                .line
                .arguments
                .iter()
                .any(|word| word == "-m" || word == "-c")
            {
                let mut folders = vec![std::env::current_dir()?];
                folders.extend(
                    std::env::var_os("PYTHONPATH")
                        .iter()
                        .flat_map(std::env::split_paths),
                );
                let folders = folders.into_iter().flat_map(std::path::absolute);
                command
                    .env("PYTHONSAFEPATH", "1")
                    .env("PYTHONPATH", std::env::join_paths(folders)?);
            }
        }
        let line = input.chunks().chain([b"\n".to_vec()]);
        let output = process::check_status(process::run(command, line, None).await?)?;
        let (printed, verdict) = split_verdict(&output.stdout);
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
        let output =
            process::check_status(process::run(self.line.command(&[]), input, None).await?)?;
        let (printed, verdicts) = split_verdict(&output.stdout);
        let mut scores = verdict::parse_list(verdicts)?;
        for score in &mut scores {
            verdict::keep_printed(score, &format!("{printed}\n{}", output.stderr));
        }
        Ok(scores)
    }

    fn files(&self) -> Vec<PathBuf> {
        self.files.clone()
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
