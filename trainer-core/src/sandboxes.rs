//! Gives each rollout the sandbox that the run's settings and its task ask for.

mod plan;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rllm_sandbox::{Command, Engine, Kind, Plan, Sandbox, Sandboxes, Session, harbor};
use walkdir::WalkDir;

pub use self::plan::harbor_task;
use crate::config::{SandboxKind, TrainConfig};
use crate::episode::Task;
use crate::flow::{AgentConfig, AgentForm};

/// This reaches a run in `FOLDER/PROJECT/NAME`.
const COPY_SEARCH_DEPTH: usize = 4;

pub(crate) struct RunSandboxes {
    sandboxes: Sandboxes,
    /// What the settings ask for, to which each task adds.
    plan: Plan,
    setup: Option<String>,
    run_folder: OnceLock<PathBuf>,
    network_warning: Once,
}

/// A sandbox that is still to be filled.
pub(crate) struct Launched {
    pub sandbox: Arc<Sandbox>,
    /// The time that the task gives its agent.
    pub time_limit: Option<Duration>,
    is_for_harbor: bool,
}

impl RunSandboxes {
    /// Returns `None` if the run has no sandbox, and an error if its kind cannot work here.
    pub async fn start(
        config: &TrainConfig,
        agent: AgentForm,
        evaluators_files: &[PathBuf],
    ) -> Result<Option<Self>> {
        let settings = &config.sandbox;
        let kind = match settings.kind {
            None => return Ok(None),
            Some(SandboxKind::Folder) => Kind::Folder,
            Some(SandboxKind::Bubblewrap) => Kind::Bubblewrap,
            Some(SandboxKind::Podman) => Kind::Container(Engine::Podman),
            Some(SandboxKind::Docker) => Kind::Container(Engine::Docker),
        };
        let sandboxes = Sandboxes::new(kind, settings.engine_args.clone())?;
        match agent {
            AgentForm::Command(files) => files.iter().for_each(|path| sandboxes.show(path)),
            _ if kind == Kind::Folder => {}
            AgentForm::Service => {
                bail!("an agent behind a URL cannot be isolated; it can only have --sandbox folder")
            }
            AgentForm::Function => tracing::info!(
                "the agent's function runs outside the sandbox, and only what it gives to \
                 `config.sandbox.run` is isolated"
            ),
            AgentForm::InProcess => {}
        }
        for path in settings.read_only.iter().map(Path::new) {
            ensure!(
                path.exists(),
                "there is no {} (`sandbox.read_only`, which is split at spaces unless it is a list)",
                path.display()
            );
            sandboxes.show(path);
            hide_copies_in(path, &sandboxes);
        }
        // Earlier runs have logged the answers too.
        sandboxes.hide(Path::new("runs"));
        for path in evaluators_files.iter().chain(&settings.tests) {
            sandboxes.hide(path);
            sandboxes.hide(&path.with_file_name("__pycache__"));
        }

        let plan = plan::of_run(settings)?;
        sandboxes
            .probe(&plan)
            .await
            .with_context(|| cannot_work(kind))?;
        Ok(Some(Self {
            sandboxes,
            plan,
            setup: settings.setup.clone(),
            run_folder: OnceLock::new(),
            network_warning: Once::new(),
        }))
    }

    pub fn show(&self, path: &Path) {
        self.sandboxes.show(path);
    }

    pub fn hide(&self, path: &Path) {
        self.sandboxes.hide(path);
    }

    /// Refuses a run in which the agent would be given the very thing that is hidden from it.
    pub fn check_view(&self) -> Result<()> {
        let copied = self
            .plan
            .files
            .folders
            .iter()
            .find_map(|folder| self.sandboxes.hidden_in(folder));
        if let Some(path) = copied {
            bail!(
                "`sandbox.template` holds {}, which the agent must not see",
                path.display()
            );
        }
        if self.sandboxes.kind() != Kind::Folder
            && let Some(path) = self.sandboxes.conflict()
        {
            bail!(
                "the sandbox would show {}, which the agent must not see: it is a dataset, an \
                 evaluator's own, the home folder or the temporary one",
                path.display()
            );
        }
        Ok(())
    }

    pub fn belong_to(&self, run_id: &str, folder: &Path) {
        self.sandboxes.belong_to(run_id, folder);
        self.run_folder.get_or_init(|| folder.into());
    }

    /// Where an episode's folder goes if it is kept.
    pub fn kept_folder(&self, episode_id: &str) -> Option<PathBuf> {
        Some(self.run_folder.get()?.join("sandboxes").join(episode_id))
    }

    pub async fn launch(&self, task: &Task) -> Result<Launched> {
        let harbor_task = harbor_task(task)?;
        let plan = plan::of_task(
            &self.plan,
            self.sandboxes.kind(),
            task,
            harbor_task.as_ref(),
        )?;
        Ok(Launched {
            sandbox: Arc::new(self.sandboxes.launch(plan).await?),
            time_limit: harbor_task.as_ref().and_then(harbor::Task::agent_timeout),
            is_for_harbor: harbor_task.is_some(),
        })
    }

    /// Connects the sandbox to the agent's session, puts its files there, and runs the set-up.
    pub async fn fill(&self, launched: &Launched, agent: &AgentConfig) -> Result<()> {
        let sandbox = &launched.sandbox;
        let session = Session {
            base_url: &agent.base_url,
            api_key: &agent.api_key,
        };
        sandbox.start(Some(session)).await?;
        if launched.is_for_harbor {
            harbor::Task::prepare(sandbox).await?;
        }
        let Some(script) = &self.setup else {
            return Ok(());
        };
        let output = sandbox.run(Command::shell(script)).await?;
        ensure!(
            output.status.success(),
            "`sandbox.setup` ended with {}; its output ends: {}",
            output.status,
            output.tail(2000)
        );
        Ok(())
    }
}

/// Hides the places in a shown folder that hold the answers once more: git's history, and other runs.
fn hide_copies_in(folder: &Path, sandboxes: &Sandboxes) {
    for entry in WalkDir::new(folder)
        .max_depth(COPY_SEARCH_DEPTH)
        .into_iter()
        .flatten()
    {
        let path = entry.path();
        if path.ends_with(".git") {
            sandboxes.hide(path);
        } else if path.ends_with("traces.db") {
            sandboxes.hide(path.parent().filter(|run| *run != folder).unwrap_or(path));
        }
    }
}

fn cannot_work(kind: Kind) -> String {
    let need = match kind {
        Kind::Folder => "a temporary folder whose programs may be run (`TMPDIR`)",
        Kind::Bubblewrap => "the package `bubblewrap`, and a kernel that allows user namespaces",
        Kind::Container(_) => "an engine that runs, and the image",
    };
    format!("cannot make a sandbox here, which needs {need}")
}

/// Says why `task` could not get what it needs from a run with these sandboxes, or with none.
pub(crate) fn check(sandboxes: Option<&RunSandboxes>, task: &Task) -> Result<()> {
    let harbor_task = harbor_task(task)?;
    let Some(run) = sandboxes else {
        ensure!(harbor_task.is_none(), plan::HARBOR_NEEDS_CONTAINER);
        return Ok(());
    };
    let plan = plan::of_task(&run.plan, run.sandboxes.kind(), task, harbor_task.as_ref());
    let plan = plan.with_context(|| format!("task {} cannot get its sandbox", task.id))?;
    if let Some(harbor_task) = harbor_task {
        run.hide(harbor_task.folder());
        if harbor_task.wants_network() && !plan.has_network {
            run.network_warning.call_once(|| {
                tracing::warn!(
                    "Harbor would give task {} the internet, and its sandbox has none. If agents or \
                     tests install packages, set `sandbox.network=true`",
                    task.id
                );
            });
        }
    }
    Ok(())
}

/// Takes out of an agent's task what tells of its tests.
pub(crate) fn hide_fields(task: &mut Task) {
    for name in [plan::TEST_FILES, harbor::FIELD] {
        task.metadata.shift_remove(name);
    }
}
