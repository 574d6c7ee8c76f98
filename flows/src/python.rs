//! Agents and evaluators that are Python functions, which run in lasting workers.

mod handle;
mod package;
mod server;
mod workers;

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use regex::Regex;
use rllm_trainer_core::config::Credit;
use rllm_trainer_core::internal::{AgentForm, Prompts};
use rllm_trainer_core::{
    AgentConfig, AgentFlow, Episode, EvalOutput, Evaluator, GroupEvaluator, Retry, Task,
    TrainConfig, async_trait,
};
use serde_json::json;

use self::handle::Handle;
pub(crate) use self::server::{REASONING_GYM_SCORER, Role};
use self::workers::Workers;
use crate::evaluator_input::{self, EvaluatorInput};
use crate::{episode, variables, verdict};

/// `FILE.py:NAME` or `MODULE:NAME`.
#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static NAMED_FUNCTION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(?:.+\.py|[A-Za-z_][\w.]*):[A-Za-z_][\w.]*$").expect("the expression is valid")
});

pub(crate) struct Function {
    workers: Workers,
    /// Whether rewards that it sets on steps count. rLLM's evaluators often set them only to log.
    scores_steps: bool,
}

/// Whether `spec` names a Python function, and not a command that ends in something like one.
pub(crate) fn is_function(spec: &str) -> bool {
    let file = spec.rsplit_once(':').map_or("", |(file, _)| file);
    let is_one_word = !spec.contains(char::is_whitespace) || std::path::Path::new(file).is_file();
    server::is_served_by_caller(spec) || NAMED_FUNCTION.is_match(spec) && is_one_word
}

impl Function {
    /// Imports the function, so that a mistake in it shows before any long work.
    pub async fn start(role: Role, spec: &str, config: &TrainConfig) -> Result<Self> {
        let workers = Workers::start(role, spec, &config.python).await?;
        Ok(Self {
            scores_steps: !workers.is_for_rllm || config.algorithm.credit == Credit::Step,
            workers,
        })
    }

    /// Whether it was written for the Python package rLLM.
    pub fn is_for_rllm(&self) -> bool {
        self.workers.is_for_rllm
    }

    async fn judge(&self, input: EvaluatorInput) -> Result<EvalOutput> {
        let reply = self.workers.call(input.chunks()).await?;
        Ok(self.complete(verdict::parse(&reply.result)?, &reply.printed))
    }

    fn complete(&self, mut output: EvalOutput, printed: &str) -> EvalOutput {
        if !self.scores_steps {
            output.steps.clear();
        }
        verdict::keep_printed(&mut output, printed);
        output
    }
}

#[async_trait]
impl AgentFlow for Function {
    fn form(&self) -> AgentForm {
        AgentForm::Function
    }

    async fn run(&self, task: &Task, config: &AgentConfig) -> Result<Episode> {
        let handle = Handle::open(config).context(Retry)?;
        let request = json!({
            "task": task,
            "config": config,
            "variables": variables::for_agent(config),
            "sandbox": handle.as_ref().map(Handle::description),
        });
        let reply = self
            .workers
            .call([request.to_string().into_bytes()])
            .await?;
        let episode = episode::parse(reply.result).await;
        episode.context("cannot read what it returned")
    }
}

#[async_trait]
impl Evaluator for Function {
    fn files(&self) -> Vec<PathBuf> {
        self.workers.file.iter().cloned().collect()
    }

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

#[async_trait]
impl GroupEvaluator for Function {
    fn files(&self) -> Vec<PathBuf> {
        self.workers.file.iter().cloned().collect()
    }

    async fn evaluate_group(&self, task: &Task, episodes: &[&Episode]) -> Result<Vec<EvalOutput>> {
        let request = evaluator_input::of_group(task, episodes);
        let reply = self
            .workers
            .call([request.to_string().into_bytes()])
            .await?;
        let outputs = verdict::parse_list(&reply.result)?.into_iter();
        Ok(outputs
            .map(|output| self.complete(output, &reply.printed))
            .collect())
    }
}
