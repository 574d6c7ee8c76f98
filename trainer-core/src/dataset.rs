//! Tasks from a file. It is read and checked once, into a temporary file, so memory holds only an offset a row.

mod json;
mod order;
mod row;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

pub(crate) use self::order::TaskOrder;
pub(crate) use self::row::is_same_name;
use crate::config::DataConfig;
use crate::episode::Task;

/// Takes each row of a file as it is read.
type Sink<'a> = dyn FnMut(Map<String, Value>) -> Result<()> + 'a;

pub(crate) struct Dataset {
    rows: File,
    /// Where each row starts, and where the last one ends.
    offsets: Vec<u64>,
}

impl Dataset {
    pub async fn open(source: &str, config: &DataConfig) -> Result<Self> {
        let (path, config) = (std::path::PathBuf::from(source), config.clone());
        let read = tokio::task::spawn_blocking(move || Self::read(&path, &config)).await?;
        read.with_context(|| format!("cannot read the dataset {source}"))
    }

    fn read(path: &Path, config: &DataConfig) -> Result<Self> {
        let mut rows = BufWriter::new(tempfile::tempfile().context("cannot make a temporary file")?);
        let (mut offsets, mut end, mut text) = (vec![0], 0, Vec::new());
        let mut keep = |fields| {
            let fields = row::normalize(fields, config)?;
            text.clear();
            serde_json::to_writer(&mut text, &fields)?;
            rows.write_all(&text).context("cannot write a temporary file")?;
            end += text.len() as u64;
            offsets.push(end);
            Ok(())
        };
        if path.is_dir() {
            bail!("it is a folder; name a file in it");
        }
        json::read(path, &mut keep)?;
        ensure!(offsets.len() > 1, "it has no rows");
        Ok(Self { rows: rows.into_inner()?, offsets })
    }

    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn task(&self, index: usize) -> Result<Task> {
        let mut text = vec![0; (self.offsets[index + 1] - self.offsets[index]) as usize];
        self.rows.read_exact_at(&mut text, self.offsets[index])?;
        Ok(row::to_task(serde_json::from_slice(&text)?, index))
    }
}
