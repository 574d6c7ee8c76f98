//! Makes the agent and the evaluators that a run's settings name.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rllm_sandbox::harbor;
use rllm_trainer_core::config::{DataConfig, JudgeConfig, Objective, ShellConfig};
use rllm_trainer_core::internal::REASONING_GYM;
use rllm_trainer_core::{AgentFlow, AgentTrainer, Evaluator, GroupEvaluator, TrainConfig};

use crate::agents::{Chat, MathTool, Shell, SolverJudge};
use crate::command::{CommandAgent, CommandEvaluator};
use crate::evaluators::ReferenceMatch;
use crate::graders::{ExitCode, HarborTests};
use crate::http::Service;
use crate::judge::Judge;
use crate::python::{self, Function, Role};

/// Returns the built-in flow, Python function, HTTP agent or command that `spec` names. A program
/// that does not exist is an error here.
pub async fn agent(spec: &str) -> Result<Arc<dyn AgentFlow>> {
    load_agent(spec, &mut TrainConfig::default()).await
}

/// Returns the built-in evaluator, Python function, HTTP evaluator or command that `spec` names.
pub async fn evaluator(spec: &str) -> Result<Arc<dyn Evaluator>> {
    load_evaluator(spec, &TrainConfig::default()).await
}

/// Returns a trainer with the agent and the evaluators that `config` names.
pub async fn trainer(mut config: TrainConfig) -> Result<AgentTrainer> {
    if config.objective == Objective::Sft {
        return Ok(AgentTrainer::for_outside_agents(config));
    }
    complete(&mut config);
    ensure!(
        config.shell == ShellConfig::default() || config.agent.as_deref() == Some("shell"),
        "the `shell` settings do nothing without `--agent shell`"
    );
    ensure!(
        config.judge == JudgeConfig::default()
            || config.group_evaluator.as_deref() == Some("judge"),
        "the `judge` settings do nothing without `--group-evaluator judge`"
    );
    let mut trainer = match config.agent.clone() {
        Some(spec) => {
            let agent = load_agent(&spec, &mut config).await?;
            AgentTrainer::new(config.clone(), agent)
        }
        None => AgentTrainer::for_outside_agents(config.clone()),
    };
    if let Some(spec) = &config.evaluator {
        trainer = trainer.evaluator(load_evaluator(spec, &config).await?);
    }
    if let Some(spec) = &config.group_evaluator {
        let evaluator = load_group_evaluator(spec.trim(), &config).await;
        trainer = trainer.group_evaluator(evaluator?);
    }
    Ok(trainer)
}

/// Fills in the settings that follow from others.
fn complete(config: &mut TrainConfig) {
    if config.evaluator.as_deref() == Some("judge")
        && config.judge.model.is_some()
        && config.group_evaluator.is_none()
    {
        config.group_evaluator = config.evaluator.take();
    }
    let is_generated = |source: &String| source.starts_with(REASONING_GYM);
    let data = &mut config.data;
    if data.val.is_none() && config.agent.is_some() {
        data.val = data.train.clone().filter(is_generated);
    }
    if data.train.iter().chain(&data.val).any(is_generated) {
        config.evaluator.get_or_insert("reasoning-gym".into());
    }
    let mut sources = data
        .train
        .iter()
        .chain(&data.val)
        .flat_map(|it| it.split(','));
    if sources.any(|source| harbor::find(source.trim().as_ref()).is_ok_and(|it| !it.is_empty())) {
        config.evaluator.get_or_insert("harbor".into());
    }
}

async fn load_agent(spec: &str, config: &mut TrainConfig) -> Result<Arc<dyn AgentFlow>> {
    let unusable = || {
        format!("cannot use the agent `{spec}` (built in: chat, shell, math-tool, solver-judge)")
    };
    Ok(match spec.trim() {
        "chat" => Arc::new(Chat::new()?),
        "shell" => Arc::new(Shell::new(config)?),
        "math-tool" => Arc::new(MathTool::new()?),
        "solver-judge" => Arc::new(SolverJudge::new()?),
        url if is_url(url) => {
            let service = Service::connect(url).await;
            Arc::new(service.context("cannot use the agent")?)
        }
        name if python::is_function(name) => {
            let function = Function::start(Role::Agent, name, config).await;
            let function = function.with_context(|| format!("cannot use the agent `{name}`"))?;
            if function.is_for_rllm() {
                follow_rllm(config);
            }
            Arc::new(function)
        }
        line => Arc::new(CommandAgent::new(line, &config.sandbox).with_context(unusable)?),
    })
}

/// A flow that was written for rLLM counts on both of these.
fn follow_rllm(config: &mut TrainConfig) {
    if config.data.hidden_fields == DataConfig::default().hidden_fields {
        config.data.hidden_fields.clear();
        tracing::info!(
            "as in rLLM, the flow sees each task's whole row, and the rewards that it sets count"
        );
    }
    config.workflow.trust_agent_rewards = true;
}

async fn load_evaluator(spec: &str, config: &TrainConfig) -> Result<Arc<dyn Evaluator>> {
    let unusable = || {
        format!(
            "cannot use the evaluator `{spec}` (built in: math, exact, contains, choice, harbor, \
             reasoning-gym, and judge with `judge.model`)"
        )
    };
    let function = async |name| {
        let started = Function::start(Role::Evaluator, name, config).await;
        started.with_context(|| format!("cannot use the evaluator `{spec}`"))
    };
    Ok(match spec.trim() {
        "math" => Arc::new(ReferenceMatch::Math),
        "exact" => Arc::new(ReferenceMatch::Exact),
        "contains" => Arc::new(ReferenceMatch::Contains),
        "choice" => Arc::new(ReferenceMatch::Choice),
        "harbor" => Arc::new(HarborTests),
        spec if let Some(line) = spec.strip_prefix("exit-code:") => {
            Arc::new(ExitCode::new(line, config).with_context(unusable)?)
        }
        "reasoning-gym" => Arc::new(function(python::REASONING_GYM_SCORER).await?),
        url if is_url(url) => {
            let service = Service::connect(url).await;
            Arc::new(service.context("cannot use the evaluator")?)
        }
        name if python::is_function(name) => Arc::new(function(name).await?),
        line => Arc::new(
            CommandEvaluator::new(line, config.sandbox.kind.is_some()).with_context(unusable)?,
        ),
    })
}

async fn load_group_evaluator(spec: &str, config: &TrainConfig) -> Result<Arc<dyn GroupEvaluator>> {
    let unusable = || format!("cannot use the group evaluator `{spec}`");
    Ok(match spec {
        "judge" => Arc::new(Judge::new(config).with_context(unusable)?),
        url if is_url(url) => {
            let service = Service::connect(url).await;
            Arc::new(service.context("cannot use the group evaluator")?)
        }
        name if python::is_function(name) => {
            let function = Function::start(Role::GroupEvaluator, name, config).await;
            Arc::new(function.with_context(unusable)?)
        }
        line => Arc::new(
            CommandEvaluator::new(line, config.sandbox.kind.is_some()).with_context(unusable)?,
        ),
    })
}

fn is_url(spec: &str) -> bool {
    spec.starts_with("http://") || spec.starts_with("https://")
}
