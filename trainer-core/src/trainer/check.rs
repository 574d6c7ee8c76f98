//! The pre-flight check. It runs a few groups through the real agent, gateway and backend, and
//! keeps nothing.

mod endings;
mod evidence;
mod findings;
mod rehearsal;
mod report;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::future::BoxFuture;
use rllm_gateway::{Gateway, GatewayConfig, Policy, WorkerConfig};

use self::evidence::Evidence;
use self::rehearsal::Rehearsal;
pub use self::report::{Finding, Report, Severity};
use super::{AgentTrainer, Subject, host, inference_folders, is_interruption};
use crate::backend::{Backend, BackendProvider};
use crate::config::{BackendKind, ServerKind, TrainConfig};
use crate::dataset::{Dataset, TaskOrder};
use crate::inference::{Folders, Inference, Setup, check_logprob_kind};
use crate::objective::rl;
use crate::progress::Phase;
use crate::rollout::{Calls, Job, Runner, derive_seed, is_uniform};
use crate::run_folder::{RunFolder, last_checkpoint};
use crate::saved_model::Resolved;
use crate::teacher::Teacher;

const GROUPS_AT_ONCE: usize = 4;
/// A check runs up to this many groups to find one whose rewards differ.
const MOST_GROUPS: usize = 16;

/// What a check starts to answer the agent's calls, and must close however it ends.
#[derive(Default)]
struct Services {
    gateway: Option<Gateway>,
    backend: Option<Box<dyn Backend>>,
    teacher: Option<Teacher>,
    inference: Inference,
}

impl Services {
    async fn close(self) {
        if let Some(gateway) = self.gateway {
            gateway.shutdown().await;
        }
        self.inference.close().await;
        if let Some(teacher) = self.teacher {
            teacher.close().await;
        }
        if let Some(backend) = self.backend {
            backend.close().await;
        }
    }
}

impl AgentTrainer {
    /// Finds out whether this run could learn, and changes nothing. `None` if it was stopped.
    ///
    /// With `gateway` set and no model, it checks that gateway's own workers.
    pub fn check(mut self, subject: Subject<'_>) -> BoxFuture<'_, Result<Option<Report>>> {
        super::leaving_no_program(async move {
            ensure!(
                self.flow.is_some(),
                "check runs the agent itself: give --agent, or `agent`"
            );
            self.note_rewards();
            let mut asked = TrainConfig::clone(&self.config);
            let scratch = tempfile::tempdir()?;
            self.config = Arc::new(scratch_config(&asked, scratch.path()));

            let mut services = Services::default();
            let investigation = self.investigate(&mut asked, subject, &mut services);
            let outcome = self.stop.run_until_cancelled(investigation).await;
            self.rollout_tasks.wait_for_teardown().await;
            services.close().await;
            match outcome {
                Some(Err(error)) if is_interruption(&error) => Ok(None),
                outcome => outcome.transpose(),
            }
        })
    }

    /// Does the check. `asked` holds the run's own settings, and `self.config` the scratch ones.
    async fn investigate(
        &self,
        asked: &mut TrainConfig,
        subject: Subject<'_>,
        services: &mut Services,
    ) -> Result<Report> {
        let tasks = asked
            .data
            .train
            .as_ref()
            .context("no tasks are set: give --train-dataset, or `data.train`")?;
        let tasks = self.training_tasks(tasks).await?;
        tasks.log_summary();
        if let Some(source) = &asked.data.val {
            self.validation_tasks(source).await?.log_summary();
        }
        let mut runner = self.start_services(asked, subject, services).await?;
        runner.tolerates_untrainable = true;
        let runner = Arc::new(runner);

        let rolling_out = self.roll_out(&runner, &tasks);
        let mut evidence = services.inference.while_serving(rolling_out).await?;
        // A standalone gateway would keep the sessions.
        if services.gateway.is_none() {
            let sessions = evidence.rollouts.iter().map(|rollout| &*rollout.episode.id);
            runner.gateway.delete_sessions(sessions.collect()).await?;
        }

        if let Some(backend) = services.backend.as_deref()
            && evidence.token_fault().is_none()
        {
            self.progress.phase(Phase::Update, 0, 0);
            rehearse_update(backend, services.teacher.as_ref(), asked, &mut evidence).await?;
        }
        let mut report = evidence.report(asked, tasks.len());
        let form = self.flow.as_ref().map(|agent| agent.form());
        report
            .findings
            .extend(form.and_then(|form| findings::exposure(&form, asked)));
        Ok(report)
    }

    /// Starts what `subject` needs, and returns a runner whose agents call it.
    async fn start_services(
        &self,
        asked: &mut TrainConfig,
        subject: Subject<'_>,
        services: &mut Services,
    ) -> Result<Runner> {
        let run_folder = RunFolder::claim(asked)?;
        let mut folder = RunFolder::claim(&self.config)?;
        let standalone = match &asked.gateway {
            Some(url) => Some(host::connect(url, asked).await?),
            None => None,
        };

        let mut settings = GatewayConfig::default();
        let mut policy = None;
        match subject {
            Subject::Backend(provider) => {
                if asked.model.name.is_empty()
                    && let Some(client) = standalone
                {
                    return Ok(self.runner(client, &folder, &services.inference));
                }
                let loading = self.load_policy(asked, provider, &run_folder, &folder, services);
                policy = Some(loading.await?);
            }
            Subject::Endpoint { base_url, api_key } => {
                ensure!(
                    !asked.inference.is_used(),
                    "give either --base-url or --inference"
                );
                let mut worker = WorkerConfig::new(base_url);
                worker.api_key = api_key;
                settings.workers = vec![worker];
                if !asked.model.name.is_empty() {
                    settings.model = Some(asked.model.name.clone());
                }
            }
        }

        folder.start(&self.config, None)?;
        let (gateway, client) = host::embed(&self.config, &folder, settings).await?;
        if let Some(policy) = policy {
            gateway.set_policy(policy);
        }
        services.gateway = Some(gateway);
        Ok(self.runner(client, &folder, &services.inference))
    }

    /// Opens the backend and the servers with the weights that the run would start from, and
    /// gives `asked` the settings that come with those.
    async fn load_policy(
        &self,
        asked: &mut TrainConfig,
        provider: &dyn BackendProvider,
        run_folder: &RunFolder,
        scratch_folder: &RunFolder,
        services: &mut Services,
    ) -> Result<Policy> {
        asked.validate_for_training()?;
        let resolved = Resolved::for_training(asked, run_folder).await?;
        *asked = resolved.config.clone();
        asked.is_rehearsal = true;
        provider.check(asked).await?;

        self.progress.phase(Phase::Loading, 0, 0);
        let tokenizer = resolved.tokenizer().await?;
        services.teacher = Teacher::open(asked, &tokenizer, provider).await?;
        let mut checkpoint = last_checkpoint(&run_folder.path)?;
        if asked.remote.server == ServerKind::Verl {
            // verl has one model for all its clients, which loading would change.
            checkpoint = None;
            ensure!(
                asked.model.start.is_none(),
                "check cannot load a checkpoint into verl; give its base model as --model"
            );
        }
        let setup = Setup {
            config: asked,
            provider,
            tokenizer: &tokenizer,
            checkpoint: checkpoint.as_ref().map(|(path, _)| path.as_path()),
            // The servers must be able to read the folder that the run itself would use.
            folders: Folders {
                logs: scratch_folder.inference(),
                ..inference_folders(run_folder)
            },
            is_for_training: true,
        };
        let (backend, inference) = Inference::open(setup).await?;
        services.inference = inference;
        let backend = services.backend.insert(backend);

        let sampler = services.inference.publish(&**backend, 0).await?;
        check_logprob_kind(sampler.logprob_kind(), asked)?;
        Ok(host::policy(asked, tokenizer, sampler))
    }

    /// Runs groups until one has rewards that differ, or more of them could not help.
    async fn roll_out(&self, runner: &Arc<Runner>, tasks: &Dataset) -> Result<Evidence> {
        let seed = self.config.training.seed;
        let group_size = self.config.algorithm.group_size;
        let mut order = TaskOrder::new(tasks.len(), self.config.data.shuffle.then_some(seed));
        let mut evidence = Evidence::default();
        for first in (0..MOST_GROUPS).step_by(GROUPS_AT_ONCE) {
            let mut jobs = Vec::new();
            for draw in first..first + GROUPS_AT_ONCE {
                let task = Arc::new(tasks.task(order.row(draw))?);
                for member in 0..group_size {
                    jobs.push(Job {
                        task: Arc::clone(&task),
                        row: draw,
                        step: 1,
                        seed: derive_seed(seed, &[1, draw, member]),
                        is_validation: false,
                    });
                }
            }

            let started = Instant::now();
            let rollouts = runner
                .run(Phase::Rollouts, jobs.len(), jobs.into_iter().map(Ok))
                .await?;
            evidence.rollout_time += started.elapsed();

            let groups = rollouts.chunks(group_size);
            evidence.varied_groups += groups.filter(|group| !is_uniform(group)).count();
            for rollout in &rollouts {
                evidence.add_calls(&Calls::pull(&runner.gateway, &rollout.episode.id).await?);
            }
            evidence.rollouts.extend(rollouts);
            if evidence.varied_groups > 0
                || self.config.teacher.model.is_some()
                || !evidence.is_worth_going_on()
            {
                break;
            }
        }
        Ok(evidence)
    }
}

/// Returns settings that write only to `scratch`, try each rollout once, and let all of them fail.
fn scratch_config(asked: &TrainConfig, scratch: &Path) -> TrainConfig {
    let mut config = asked.clone();
    config.output = Some(scratch.into());
    config.resume = false;
    config.gateway = None;
    config.training.disk_timeout_s = 0.0;
    config.workflow.retry_limit = 1;
    config.workflow.max_failed_fraction = 1.0;
    config
}

/// Measures an update on the evidence's rollouts, and leaves the weights as they are.
async fn rehearse_update(
    backend: &dyn Backend,
    teacher: Option<&Teacher>,
    config: &TrainConfig,
    evidence: &mut Evidence,
) -> Result<()> {
    let rehearsal = Rehearsal {
        backend,
        // A server may keep a gradient for whoever steps next.
        has_backward: config.backend == BackendKind::Local,
    };
    let adam = config.training.adam(1, 1);
    // The gap is judged among the findings, so that the other findings are still reported.
    let gap_limit = None;

    let started = Instant::now();
    rl::train(
        &rehearsal,
        teacher,
        &mut evidence.rollouts,
        config,
        adam,
        gap_limit,
        &mut evidence.update,
    )
    .await?;
    evidence.update_time = Some(started.elapsed());
    Ok(())
}
