//! Reads tasks from a dataset's files.
//!
//! The files are read and checked once, into a temporary file, so memory holds only an offset a
//! row.

mod files;
mod format;
mod hiding;
mod order;
mod row;
mod survey;
mod transcripts;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::Xxh3;

use self::files::DataFile;
pub(crate) use self::files::Purpose;
pub use self::files::REASONING_GYM;
pub(crate) use self::hiding::visible_task;
pub(crate) use self::order::TaskOrder;
pub(crate) use self::row::session_task;
use self::survey::Survey;
pub(crate) use self::transcripts::Transcripts;
use crate::config::DataConfig;
use crate::episode::Task;
use crate::flow::{AgentFlow, Evaluator};
use crate::sandboxes::RunSandboxes;

/// What a run does with a dataset's tasks, which decides what they must hold.
pub(crate) struct Usage {
    pub purpose: Purpose,
    /// It is `None` where the agents run elsewhere.
    pub agent: Option<Arc<dyn AgentFlow>>,
    pub evaluator: Option<Arc<dyn Evaluator>>,
    pub sandboxes: Option<Arc<RunSandboxes>>,
    /// The command line of the Python that generates tasks.
    pub python: Vec<String>,
}

pub(crate) struct Dataset {
    /// The temporary file, which holds each row's JSON.
    rows: File,
    /// Where each row starts, and where the last one ends.
    offsets: Vec<u64>,
    fingerprint: String,
    config: DataConfig,
    /// Its name, and which of its fields became the instruction and the reference.
    summary: String,
}

impl Dataset {
    /// Reads `source`, and warns of what is doubtful in it. A task that the agent could not work
    /// on, or that the evaluator could never score, is an error.
    pub async fn open(source: &str, config: &DataConfig, usage: Usage) -> Result<Self> {
        let open = async {
            let files = files::find(source, usage.purpose, &usage.python).await?;
            if let Some(sandboxes) = &usage.sandboxes {
                sandboxes.hide(Path::new(source));
                for file in &files {
                    sandboxes.hide(&file.path);
                }
            }
            let config = config.clone();
            let source = source.to_owned();
            let read = move || {
                let mut survey = Survey::new(&config, &usage);
                let mut dataset = Self::read(&files, &config, &mut survey)?;
                let name = files::describe(&source, &files);
                for warning in survey.warnings() {
                    tracing::warn!("{name}: {warning}");
                }
                dataset.summary = format!("{name}: {}", dataset.summary);
                Ok(dataset)
            };
            tokio::task::spawn_blocking(read).await?
        };
        let dataset: Result<Self> = open.await;
        dataset.with_context(|| format!("cannot read the dataset {source}"))
    }

    fn read(files: &[DataFile], config: &DataConfig, survey: &mut Survey) -> Result<Self> {
        let temporary = tempfile::tempfile().context("cannot make a temporary file")?;
        let mut rows = BufWriter::new(temporary);
        let mut offsets = vec![0];
        let mut end = 0;
        let mut hasher = Xxh3::new();
        let mut text = Vec::new();
        for file in files {
            let read = format::read_rows(&file.path, config, &mut |fields| {
                text.clear();
                serde_json::to_writer(&mut text, &fields)?;
                survey.add(row::read(fields, config)?)?;
                hasher.update(&text);
                rows.write_all(&text)
                    .context("cannot write a temporary file")?;
                end += text.len() as u64;
                offsets.push(end);
                Ok(())
            });
            match &file.name {
                Some(name) => read.with_context(|| name.clone())?,
                None => read?,
            }
        }
        ensure!(offsets.len() > 1, "it has no rows");
        Ok(Self {
            rows: rows.into_inner()?,
            offsets,
            fingerprint: format!("{:032x}", hasher.digest128()),
            config: config.clone(),
            summary: survey.summary(),
        })
    }

    /// A run calls this once it can start, so that a run that cannot prints only its error.
    pub fn log_summary(&self) {
        tracing::info!("{}", self.summary);
    }

    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// A hash of the rows in their order. It does not depend on how they are divided among files.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    pub fn task(&self, index: usize) -> Result<Task> {
        let start = self.offsets[index];
        let end = self.offsets[index + 1];
        let mut text = vec![0; (end - start) as usize];
        self.rows.read_exact_at(&mut text, start)?;
        let read = row::read(serde_json::from_slice(&text)?, &self.config)?;
        Ok(row::to_task(read, index))
    }
}

#[cfg(test)]
mod tests;
