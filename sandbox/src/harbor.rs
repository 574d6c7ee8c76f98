//! Tasks in Harbor's format: a folder with `instruction.md`, `task.toml`, an environment and tests.

mod grading;
mod settings;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub use self::grading::Grade;
use self::settings::Settings;
use crate::image::ImageSource;
use crate::plan::Plan;

/// The field of a dataset's row that holds a task's folder.
pub const FIELD: &str = "harbor_task";
const SETTINGS: &str = "task.toml";
const INSTRUCTION: &str = "instruction.md";

/// One task, in which there is nothing that we do not support.
pub struct Task {
    folder: PathBuf,
    settings: Settings,
}

/// Returns the tasks' folders by name, if `folder` is a task or holds some.
pub fn find(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    if folder.join(SETTINGS).is_file() {
        return Ok(vec![folder.into()]);
    }
    let mut inner = Vec::new();
    for entry in folder.read_dir()? {
        inner.push(entry?.path());
    }
    if !inner.iter().any(|path| path.join(SETTINGS).is_file()) {
        return Ok(Vec::new());
    }
    // One that has only a part of a task is listed too, so that it is refused and not left out.
    let parts = [SETTINGS, INSTRUCTION, "tests/test.sh"];
    inner.retain(|path| parts.iter().any(|part| path.join(part).exists()));
    inner.sort();
    Ok(inner)
}

impl Task {
    /// Reads a task, and refuses by name whatever in it we do not support.
    pub fn read(folder: &Path) -> Result<Self> {
        let read = || {
            let text = rllm_common::text::read(&folder.join(SETTINGS)).context(SETTINGS)?;
            let task = Self {
                folder: folder.into(),
                settings: Settings::parse(&text).context(SETTINGS)?,
            };
            task.check_files()?;
            anyhow::Ok(task)
        };
        read().with_context(|| format!("cannot use the Harbor task {}", folder.display()))
    }

    fn check_files(&self) -> Result<()> {
        for name in [
            "environment/docker-compose.yaml",
            "environment/docker-compose.yml",
            ".harborignore",
            "tests/.harborignore",
        ] {
            ensure!(!self.folder.join(name).exists(), "{name} is not supported");
        }
        for name in [INSTRUCTION, "tests/test.sh"] {
            ensure!(self.folder.join(name).is_file(), "it has no {name}");
        }
        ensure!(
            self.settings.environment.docker_image.is_some() || self.dockerfile().is_file(),
            "it has neither environment/Dockerfile nor `environment.docker_image`"
        );
        Ok(())
    }

    fn dockerfile(&self) -> PathBuf {
        self.folder.join("environment/Dockerfile")
    }

    /// What the agent is asked. As in Harbor, comments at the top that mark a benchmark are left out.
    pub fn instruction(&self) -> Result<String> {
        let text = rllm_common::text::read(&self.folder.join(INSTRUCTION))?;
        let is_canary = |line: &&str| {
            let line = line.trim();
            let is_comment =
                line.starts_with('#') || line.starts_with("<!--") && line.ends_with("-->");
            is_comment && line.to_lowercase().contains("canary")
        };
        let lines = text
            .lines()
            .skip_while(is_canary)
            .skip_while(|line| line.trim().is_empty());
        Ok(lines.collect::<Vec<_>>().join("\n").trim_end().into())
    }

    /// Its folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// How long the agent may work before the task is graded as it stands.
    pub fn agent_timeout(&self) -> Option<Duration> {
        self.settings.agent.timeout_sec.map(|seconds| seconds.0)
    }

    /// Whether the task expects to reach the internet, as it does unless it says otherwise.
    pub fn wants_network(&self) -> bool {
        self.settings.wants_network()
    }

    /// Adds the task's environment to a plan. Limits and variables that the plan has already stand.
    pub fn add_to(&self, plan: &mut Plan) -> Result<()> {
        let environment = &self.settings.environment;
        plan.image = Some(match &environment.docker_image {
            Some(name) => ImageSource::Named(name.clone()),
            None => ImageSource::Dockerfile {
                path: self.dockerfile(),
                timeout: Some(environment.build_timeout_sec.unwrap_or_default().0),
            },
        });
        let files = self.folder.join("environment");
        if files.is_dir() && !self.dockerfile().exists() {
            plan.files.folders.push(files);
        }
        plan.tests.folders.push(self.folder.join("tests"));

        plan.workdir = Some(environment.workdir.clone().unwrap_or_default());
        plan.user = self.settings.agent.user.as_ref().map(ToString::to_string);
        plan.runs_entry_point = true;
        plan.has_network &= self.wants_network();
        plan.limits.cpus = environment.cpus;
        plan.limits.memory_mib = plan.limits.memory_mib.or(environment.memory_mib()?);
        plan.limits.disk_mib = plan.limits.disk_mib.or(environment.storage_mib()?);

        // Those of the verifier are looked at now, so that a missing one stops the run at its start.
        settings::fill(&self.settings.verifier.env, &plan.variables)?;
        let mut variables = settings::fill(&environment.env, &plan.variables)?;
        variables.append(&mut plan.variables);
        plan.variables = variables;
        Ok(())
    }
}
