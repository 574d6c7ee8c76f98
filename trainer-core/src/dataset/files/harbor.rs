//! Makes a row of each task in a folder of Harbor tasks.

use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use rllm_sandbox::harbor;
use serde_json::json;

use super::DataFile;

/// Returns `None` if the folder holds no such tasks.
pub(super) fn list(folder: &Path) -> Result<Option<DataFile>> {
    let folders = harbor::find(folder)?;
    if folders.is_empty() {
        return Ok(None);
    }
    let mut rows = BufWriter::new(tempfile::Builder::new().suffix(".jsonl").tempfile()?);
    for folder in folders {
        let task = harbor::Task::read(&folder)?;
        let row = json!({
            "id": folder.canonicalize()?.file_name().unwrap_or_default().to_string_lossy(),
            "instruction": task.instruction()?,
            harbor::FIELD: folder.to_string_lossy(),
        });
        writeln!(rows, "{row}")?;
    }
    Ok(Some(DataFile::generated(rows.into_inner()?)))
}
