//! Finds the runs that the viewer is to show.

mod index;
mod logs;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rllm_gateway::internal::viewer::Run;

use self::logs::Logs;
use super::start::tokenizer_of_start;
use super::{DATABASE, MARKER, Versioned, holds_run, read_versioned};

/// How far below a folder its runs may lie. `runs/PROJECT/EXPERIMENT` is three below the project.
const MAX_DEPTH: usize = 3;

/// Opens the runs that `folders` name. Each is a run's folder, or a folder with runs below it.
pub fn runs_to_view(folders: &[PathBuf]) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for folder in folders {
        if holds_run(folder) {
            runs.push(open(folder)?);
            continue;
        }
        let count_before = runs.len();
        if folder.is_dir() {
            open_below(folder, MAX_DEPTH, &mut runs)?;
        }
        ensure!(
            runs.len() > count_before,
            "{} is not a run's folder: it has no {MARKER}, and no run below it can be shown",
            folder.display()
        );
    }
    let mut seen = HashSet::new();
    runs.retain(|run| {
        let folder = Path::new(&run.name);
        seen.insert(folder.canonicalize().unwrap_or(folder.into()))
    });
    Ok(runs)
}

/// One folder that cannot be read does not keep the others from being shown.
fn open_below(folder: &Path, depth: usize, runs: &mut Vec<Run>) -> Result<()> {
    let cannot_read = || format!("cannot read {}", folder.display());
    let mut children = Vec::new();
    for entry in folder.read_dir().with_context(cannot_read)? {
        children.push(entry.with_context(cannot_read)?.path());
    }
    children.sort();

    for child in children {
        let outcome = if holds_run(&child) {
            open(&child).map(|run| runs.push(run))
        } else if depth > 1 && child.is_dir() {
            open_below(&child, depth - 1, runs)
        } else {
            Ok(())
        };
        if let Err(error) = outcome {
            tracing::warn!("{} is not shown: {error:#}", child.display());
        }
    }
    Ok(())
}

fn open(folder: &Path) -> Result<Run> {
    read_versioned::<Versioned>(&folder.join(MARKER))?;
    let settings = logs::read_settings(folder)?;
    let named_model = settings["model"]["name"].as_str().unwrap_or_default();
    // This drops a slash at the end, which a shell's completion adds.
    let name: PathBuf = folder.components().collect();
    Ok(Run {
        name: name.to_string_lossy().into(),
        model: tokenizer_of_start(folder).unwrap_or(named_model.into()),
        database: folder.join(DATABASE),
        logs: Box::new(Logs::new(folder, &settings)),
    })
}
