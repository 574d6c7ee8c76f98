//! Opens the datasets that a run takes its tasks from.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::{AgentTrainer, open_files};
use crate::dataset::{Dataset, Purpose, Usage};
use crate::position::Position;
use crate::sandboxes::RunSandboxes;
use crate::source::{Launched, Pulled, Source};

impl AgentTrainer {
    /// A run with an agent launches its rollouts. Any other pulls sessions from its gateway.
    pub(super) async fn source(&self, position: &Position) -> Result<Source> {
        let config = &self.config;
        let train = config.data.train.as_deref();
        if self.flow.is_some() {
            let train = train.context("no tasks are set: give --train-dataset, or `data.train`")?;
            let tasks = self.training_tasks(train).await?;
            return Ok(Source::Launched(Launched::new(
                tasks,
                config,
                &position.source,
            )));
        }

        config.validate_for_outside_agents()?;
        ensure!(
            config.sandbox.kind.is_none(),
            "--sandbox is for an agent that the run starts itself: give --agent"
        );
        let tasks = match train {
            Some(train) => Some(self.open(train, Purpose::Training).await?),
            None => None,
        };
        let pulled = Pulled::new(tasks, config, self.has_evaluator(), &position.source)?;
        Ok(Source::Pulled(pulled))
    }

    pub(super) async fn training_tasks(&self, source: &str) -> Result<Dataset> {
        self.check_can_score()?;
        let algorithm = &self.config.algorithm;
        let batch = self
            .config
            .data
            .train_batch_size
            .saturating_mul(algorithm.group_size);
        let batches_at_once = algorithm.max_staleness.saturating_add(1);
        open_files::check(&self.config, batch.saturating_mul(batches_at_once))?;
        self.open(source, Purpose::Training).await
    }

    pub(super) async fn validation_tasks(&self, source: &str) -> Result<Dataset> {
        self.check_can_score()?;
        let tasks = self.open(source, Purpose::Validation).await?;
        let rollouts = tasks.len().saturating_mul(self.config.sampling.val_samples);
        open_files::check(&self.config, rollouts)?;
        Ok(tasks)
    }

    pub(super) fn has_evaluator(&self) -> bool {
        self.evaluator.is_some() || self.group_evaluator.is_some()
    }

    /// A run must be able to score the tasks that it rolls out itself.
    fn check_can_score(&self) -> Result<()> {
        ensure!(
            self.has_evaluator()
                || self.config.workflow.trust_agent_rewards
                || self.config.only_distills(),
            "no evaluator is set: give --evaluator, or `evaluator`"
        );
        Ok(())
    }

    async fn open(&self, source: &str, purpose: Purpose) -> Result<Dataset> {
        let sandboxes = self
            .sandboxes
            .get_or_try_init(|| self.start_sandboxes())
            .await?;
        let usage = Usage {
            sandboxes: sandboxes.clone(),
            purpose,
            agent: self.flow.clone(),
            evaluator: self.evaluator.clone(),
            python: self.config.python.program.clone(),
        };
        let dataset = Dataset::open(source, &self.config.data, usage).await?;
        if let Some(sandboxes) = sandboxes {
            sandboxes.check_view()?;
        }
        Ok(dataset)
    }

    async fn start_sandboxes(&self) -> Result<Option<Arc<RunSandboxes>>> {
        let Some(agent) = &self.flow else {
            return Ok(None);
        };
        let mut evaluators_files = Vec::new();
        evaluators_files.extend(self.evaluator.iter().flat_map(|it| it.files()));
        evaluators_files.extend(self.group_evaluator.iter().flat_map(|it| it.files()));
        let sandboxes = RunSandboxes::start(&self.config, agent.form(), &evaluators_files).await?;
        if let (Some(sandboxes), Some(evaluator)) = (&sandboxes, &self.evaluator) {
            evaluator
                .tools()
                .iter()
                .for_each(|path| sandboxes.show(path));
        }
        Ok(sandboxes.map(Arc::new))
    }
}
