//! Generates the tasks of `reasoning-gym:NAME` with that Python package.

use std::io::{Read, Seek};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rllm_common::process::Program;

use super::{DataFile, Purpose};

/// What starts such a source.
pub const PREFIX: &str = "reasoning-gym:";
const GENERATOR: &str = include_str!("generate_tasks.py");

/// `name` may end in options, as in `chain_sum?size=500&max_terms=3`.
pub(super) async fn generate(name: &str, purpose: Purpose, python: &[String]) -> Result<DataFile> {
    let rows = tempfile::Builder::new().suffix(".jsonl").tempfile()?;
    let mut complaints = tempfile::tempfile()?;
    let (program, arguments) = python.split_first().context("`python.program` is empty")?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .args(["-c", GENERATOR, name, &purpose.to_string()]);
    // Some generators go through sets, and the scorer must make the same tasks again.
    command.env("PYTHONHASHSEED", "0");
    command
        .stdin(Stdio::null())
        .stdout(rows.reopen()?)
        .stderr(complaints.try_clone()?);
    let started = Program::start(command, None);
    let mut started =
        started.with_context(|| format!("cannot start `{program}` (`python.program`)"))?;
    let status = started.wait().await?;

    let mut said = Vec::new();
    complaints.rewind()?;
    complaints.read_to_end(&mut said)?;
    let said = String::from_utf8_lossy(&said);
    let last_line = said.trim_end().lines().next_back().unwrap_or_default();
    ensure!(status.success(), "{last_line:.1000}");
    Ok(DataFile::generated(rows))
}
