//! Reads what a sandbox is to be, from the run's settings and from a task's row.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use rllm_sandbox::{Files, ImageSource, Kind, Limits, Plan, harbor};
use serde_json::Value;

use crate::config::SandboxConfig;
use crate::episode::Task;

const FILES: &str = "files";
pub(super) const TEST_FILES: &str = "test_files";
const IMAGE: &str = "docker_image";
pub(super) const HARBOR_NEEDS_CONTAINER: &str = "Harbor tasks need --sandbox podman or docker";

pub(super) fn of_run(settings: &SandboxConfig) -> Result<Plan> {
    let mut image = settings.image.clone().map(ImageSource::Named);
    if let Some(path) = &settings.dockerfile {
        ensure!(
            path.is_file(),
            "there is no file {} (`sandbox.dockerfile`)",
            path.display()
        );
        image = Some(ImageSource::Dockerfile {
            path: path.clone(),
            timeout: None,
        });
    }
    Ok(Plan {
        image,
        workdir: settings.workdir.clone(),
        variables: variables(&settings.variables)?,
        has_network: settings.network,
        limits: Limits {
            memory_mib: settings.max_memory_mib.map(|most| most as u64),
            processes: settings.max_processes.map(|most| most as u64),
            disk_mib: settings.max_disk_mib.map(|most| most as u64),
            cpus: None,
        },
        files: files_in(settings.template.as_ref()).context("`sandbox.template`")?,
        tests: files_in(settings.tests.as_ref()).context("`sandbox.tests`")?,
        ..Plan::default()
    })
}

fn files_in(folder: Option<&PathBuf>) -> Result<Files> {
    let mut files = Files::default();
    if let Some(folder) = folder {
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        files.folders.push(folder.clone());
        files.check_folders()?;
    }
    Ok(files)
}

fn variables(entries: &[String]) -> Result<BTreeMap<String, String>> {
    let mut variables = BTreeMap::new();
    for entry in entries {
        let (name, value) = match entry.split_once('=') {
            Some((name, value)) => (name, value.to_owned()),
            None => {
                let value = std::env::var(entry);
                (
                    entry.as_str(),
                    value.with_context(|| format!("`sandbox.variables` names {entry}"))?,
                )
            }
        };
        variables.insert(name.into(), value);
    }
    Ok(variables)
}

/// Reads the Harbor task that a row stands for, if it does.
pub fn harbor_task(task: &Task) -> Result<Option<harbor::Task>> {
    let folder = task.metadata.get(harbor::FIELD).and_then(Value::as_str);
    folder
        .map(|folder| harbor::Task::read(folder.as_ref()))
        .transpose()
}

pub(super) fn of_task(
    run: &Plan,
    kind: Kind,
    task: &Task,
    harbor_task: Option<&harbor::Task>,
) -> Result<Plan> {
    let is_container = matches!(kind, Kind::Container(_));
    let mut plan = run.clone();
    if let Some(harbor_task) = harbor_task {
        ensure!(is_container, HARBOR_NEEDS_CONTAINER);
        harbor_task.add_to(&mut plan)?;
    } else if let Some(Value::String(name)) = task.metadata.get(IMAGE) {
        ensure!(
            is_container,
            "its `{IMAGE}` needs --sandbox podman or docker"
        );
        plan.image = Some(ImageSource::Named(name.clone()));
    }
    ensure!(
        plan.image.is_some() || !is_container,
        "a container needs `sandbox.image`, `sandbox.dockerfile`, or a task with a `{IMAGE}`"
    );

    for (field, files) in [(FILES, &mut plan.files), (TEST_FILES, &mut plan.tests)] {
        files.texts = texts(task.metadata.get(field).unwrap_or(&Value::Null))
            .with_context(|| format!("its `{field}` must give relative paths to texts"))?;
        files.check()?;
    }
    Ok(plan)
}

/// A table holds such an object as JSON text, or with a null for each file of the other rows.
fn texts(field: &Value) -> Result<BTreeMap<String, String>> {
    let given: BTreeMap<String, Option<String>> = match field {
        Value::Null => BTreeMap::new(),
        Value::String(text) if text.trim().is_empty() => BTreeMap::new(),
        Value::String(text) => serde_json::from_str(text)?,
        Value::Object(_) => serde_json::from_value(field.clone())?,
        _ => bail!("it is no object"),
    };
    let present = given
        .into_iter()
        .filter_map(|(path, text)| Some((path, text?)));
    Ok(present.collect())
}
