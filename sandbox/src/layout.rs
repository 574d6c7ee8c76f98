//! A sandbox's folders on this machine, and the paths that they have inside it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rllm_common::process::scratch_folder;
use tempfile::TempDir;

use crate::plan::Files;
use crate::shared::files::{copy_file, copy_into, stays_inside, walk};
use crate::view::is_in_system;

/// Where an isolated sandbox has its first process.
pub(crate) const INIT: &str = "/.rllm/init";

/// One of a sandbox's folders.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    /// The rollout's folder.
    Work,
    /// What the trainer gives, which is read-only inside.
    Given,
    /// The tests, which is empty until the agent is gone.
    Tests,
    Home,
    Temporary,
    SharedMemory,
}

impl Place {
    const ALL: [Self; 6] = [
        Self::Work,
        Self::Given,
        Self::Tests,
        Self::Home,
        Self::Temporary,
        Self::SharedMemory,
    ];

    /// Its path in an isolated sandbox.
    pub fn inside(self) -> &'static str {
        match self {
            Self::Work => "/rollout",
            Self::Given => "/.rllm/given",
            Self::Tests => "/tests",
            Self::Home => "/home/agent",
            Self::Temporary => "/tmp",
            Self::SharedMemory => "/dev/shm",
        }
    }
}

/// The temporary folder that holds all places. Even a `kill -9` of the trainer removes it.
#[derive(Clone)]
pub(crate) struct Layout {
    pub scratch: Arc<TempDir>,
}

impl Layout {
    pub fn new() -> Result<Self> {
        let scratch = scratch_folder().context("cannot make a temporary folder")?;
        fs::set_permissions(scratch.path(), Permissions::from_mode(0o700))?;
        let layout = Self {
            scratch: Arc::new(scratch),
        };
        for place in Place::ALL {
            fs::create_dir(layout.outside(place))?;
        }
        Ok(layout)
    }

    /// A place's path on this machine.
    pub fn outside(&self, place: Place) -> PathBuf {
        let name = Path::new(place.inside()).file_name().unwrap_or_default();
        self.scratch.path().join(name)
    }

    /// Removes the folder, also if a command has locked parts of it. The standard library's removal
    /// recurses, so deep nesting would overflow the stack.
    pub async fn remove(&self) -> Result<()> {
        let script = r#"rm -rf -- "$1" 2>/dev/null || { chmod -R u+rwx -- "$1"; rm -rf -- "$1"; }"#;
        shell(script, &[self.scratch.path()]).await
    }

    /// Moves the rollout's folder away, also to another file system.
    pub async fn keep(&self, to: &Path) -> Result<()> {
        fs::create_dir_all(to.parent().unwrap_or(to))?;
        shell(r#"mv -- "$1" "$2""#, &[&self.outside(Place::Work), to]).await
    }
}

async fn shell(script: &str, paths: &[&Path]) -> Result<()> {
    let mut command = tokio::process::Command::new("/bin/sh");
    command
        .args(["-c", &format!("PATH=/usr/bin:/bin:$PATH; {script}"), "sh"])
        .args(paths);
    // Ctrl-C must not reach it.
    let output = command.process_group(0).output().await?;
    ensure!(
        output.status.success(),
        "{:.500}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

impl Files {
    /// Refuses a path that would lead out of the folder.
    pub fn check(&self) -> Result<()> {
        for path in self.texts.keys() {
            let mut parts = Path::new(path)
                .components()
                .filter(|part| *part != Component::CurDir)
                .peekable();
            let is_inside =
                parts.peek().is_some() && parts.all(|part| matches!(part, Component::Normal(_)));
            ensure!(
                is_inside,
                "the file {path:?} needs a relative path without `..`"
            );
        }
        Ok(())
    }

    /// Refuses a folder that could not be copied faithfully.
    pub fn check_folders(&self) -> Result<()> {
        for folder in &self.folders {
            check_links(folder).with_context(|| format!("cannot copy {}", folder.display()))?;
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.folders.is_empty() && self.texts.is_empty()
    }

    /// Writes them into `to`, with copies of the files and folders `more` under their own names.
    pub(crate) fn write_with(&self, more: &[PathBuf], to: &Path) -> Result<()> {
        self.check()?;
        fs::create_dir_all(to)?;
        for folder in &self.folders {
            copy_folder(folder, to).with_context(|| format!("cannot copy {}", folder.display()))?;
        }
        for path in more {
            let copy = to.join(path.file_name().unwrap_or_default());
            let copied = if path.is_dir() {
                copy_folder(path, &copy)
            } else {
                let _ = fs::remove_file(&copy);
                copy_file(path, &copy)
            };
            copied.with_context(|| format!("cannot copy {}", path.display()))?;
        }
        for (name, text) in &self.texts {
            write_text(to, name, text).with_context(|| format!("cannot write {name:?}"))?;
        }
        Ok(())
    }
}

fn copy_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    check_links(from)?;
    copy_into(from, to, |_| Ok(()))
}

/// A link that leaves its folder would dangle in the copy, or would let the agent change the original.
fn check_links(folder: &Path) -> std::io::Result<()> {
    walk(folder, |path, found| {
        if found.is_symlink() && !stays_inside(path, folder)? && !is_in_system(&path.read_link()?) {
            let cause = format!(
                "the link {} leads out of it; put a copy there",
                path.display()
            );
            return Err(std::io::Error::other(cause));
        }
        Ok(())
    })
}

fn write_text(root: &Path, name: &str, text: &str) -> Result<()> {
    let path = root.join(name);
    for folder in path.ancestors().take_while(|folder| *folder != root) {
        ensure!(
            !folder.is_symlink(),
            "its path has a link, which could lead anywhere"
        );
    }
    fs::create_dir_all(path.parent().unwrap_or(root))?;
    let _ = fs::remove_file(&path);
    fs::write(&path, text)?;
    if text.starts_with("#!") {
        fs::set_permissions(&path, Permissions::from_mode(0o755))?;
    }
    Ok(())
}
