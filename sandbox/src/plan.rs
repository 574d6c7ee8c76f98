//! What one rollout's sandbox is to be.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::image::{Engine, ImageSource};

/// The ways to give a rollout a place of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A fresh folder, which isolates nothing.
    Folder,
    /// Namespaces, in which this machine's system is read-only.
    Bubblewrap,
    /// A container from an image.
    Container(Engine),
}

/// What all of a sandbox's processes may take together.
#[derive(Debug, Clone, Default)]
pub struct Limits {
    /// Memory that no file backs.
    pub memory_mib: Option<u64>,
    /// Processes and threads.
    pub processes: Option<u64>,
    /// Files in the rollout's folder and in the temporary ones.
    pub disk_mib: Option<u64>,
    /// Cores. Only a container has this limit.
    pub cpus: Option<f64>,
}

/// The run's settings for a sandbox, together with the task's.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// What a container starts from.
    pub image: Option<ImageSource>,
    /// Where commands start in a container. `None` is a fresh folder, and empty is the image's own.
    pub workdir: Option<String>,
    /// Who runs commands in a container, if not the image's own user.
    pub user: Option<String>,
    /// Whether the image's entry point is run before anything else.
    pub runs_entry_point: bool,
    /// Variables that every command gets.
    pub variables: BTreeMap<String, String>,
    /// Whether more than the gateway can be reached.
    pub has_network: bool,
    /// What it may take.
    pub limits: Limits,
    /// What the working directory starts with.
    pub files: Files,
    /// What appears once the agent is gone.
    pub tests: Files,
}

/// Files to put into a folder. Later ones replace earlier ones.
#[derive(Debug, Clone, Default)]
pub struct Files {
    /// Folders whose contents are copied.
    pub folders: Vec<PathBuf>,
    /// Texts by their relative paths. One that starts with `#!` can be run.
    pub texts: BTreeMap<String, String>,
}
