//! Reads the episode that an outside agent reported.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rllm_sandbox::{Content, Sandbox};
use rllm_trainer_core::Episode;
use rllm_trainer_core::internal::room::{self, Readers, SMALL_BYTES};
use rustix::fs::{Mode, OFlags};
use serde::Deserialize;
use serde_json::Value;
use tokio::task::spawn_blocking;

use crate::size::{self, MAX_TEXT_BYTES, Place};

/// Reads an episode from a file. An agent need not write one, and then it has an empty one.
pub(crate) async fn read(path: &Path, readers: &Readers) -> Result<Episode> {
    if path
        .symlink_metadata()
        .is_err_and(|error| error.kind() == ErrorKind::NotFound)
    {
        return Ok(Episode::default());
    }
    let found = path.metadata()?;
    ensure!(found.is_file(), "it is not a regular file");
    size::check_text(found.len())?;

    let mut _turn = None;
    if found.len() > SMALL_BYTES as u64 {
        _turn = readers.turn().await;
    }
    let path = path.to_owned();
    parse(spawn_blocking(move || read_text(&path)).await??).await
}

/// The same for a file in a sandbox, which is read from inside, since it may be a link.
pub(crate) async fn read_in(sandbox: &Sandbox, path: &str, readers: &Readers) -> Result<Episode> {
    let mut _turn = None;
    let mut content = sandbox.read(path, SMALL_BYTES as u64).await?;
    if let Content::TooLarge(bytes) = content {
        size::check_text(bytes)?;
        _turn = readers.turn().await;
        content = sandbox.read(path, bytes).await?;
    }
    match content {
        Content::Missing => Ok(Episode::default()),
        Content::TooLarge(_) => bail!("it is still being written"),
        Content::Bytes(bytes) => parse(spawn_blocking(move || decode(&bytes[..])).await??).await,
    }
}

/// The file may have grown since it was looked at, or have been replaced with a FIFO.
fn read_text(path: &Path) -> Result<String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = rustix::fs::open(path, flags, Mode::empty()).map_err(std::io::Error::from)?;
    decode(File::from(file))
}

fn decode(source: impl Read) -> Result<String> {
    let text = rllm_common::text::decode(source)?;
    let mut bytes = Vec::new();
    text.take(MAX_TEXT_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    size::check_text(bytes.len() as u64)?;
    String::from_utf8(bytes).context("it is not UTF-8")
}

/// Parses an episode as JSON, in which `answer` is short for `artifacts.answer`. Blank text is an
/// empty episode. A large one first waits for room in memory.
pub(crate) async fn parse(text: String) -> Result<Episode> {
    if json_in(&text).is_empty() {
        return Ok(Episode::default());
    }
    ensure!(
        json_in(&text).starts_with('{'),
        "it should be a JSON object: an Episode, or {{\"answer\": ...}}"
    );

    let measuring =
        spawn_blocking(move || (size::parsed_bytes(json_in(&text), Place::Episode), text));
    let (bytes, text) = measuring.await?;
    room::claim(bytes?).await;
    spawn_blocking(move || build(json_in(&text))).await?
}

fn json_in(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

fn build(json: &str) -> Result<Episode> {
    #[derive(Deserialize)]
    struct Short {
        answer: Option<Value>,
    }

    let mut parser = serde_json::Deserializer::from_str(json);
    let mut episode: Episode =
        serde_path_to_error::deserialize(&mut parser).map_err(size::shorten)?;
    let short: Short = serde_json::from_str(json)?;
    if let Some(answer) = short.answer {
        episode.artifacts.insert("answer".into(), answer);
    }
    Ok(episode)
}
