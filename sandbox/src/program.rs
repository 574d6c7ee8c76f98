//! Finds what a program of this machine needs beside the system: its interpreter and its packages.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use crate::view::is_in_system;

/// Links and interpreters are followed this far.
const MAX_HOPS: usize = 16;

/// Returns the files and folders that a sandbox must show for `program`, a name or a path.
pub fn files_of_program(program: &str) -> Vec<PathBuf> {
    let mut needed = Vec::new();
    let mut next = locate(program);
    for _ in 0..MAX_HOPS {
        let Some(path) = next else { break };
        if !is_in_system(&path) {
            needed.push(installation_of(&path).unwrap_or(path.clone()));
        }
        needed.extend(user_packages_of(&path));
        next = match path.read_link() {
            Ok(target) => Some(beside(&path, &target)),
            Err(_) => interpreter_of(&path).and_then(|interpreter| locate(&interpreter)),
        };
    }
    needed
}

fn locate(program: &str) -> Option<PathBuf> {
    let found = if program.contains('/') {
        PathBuf::from(program)
    } else {
        let folders = std::env::var_os("PATH")?;
        let mut candidates = std::env::split_paths(&folders).map(|folder| folder.join(program));
        candidates.find(|path| path.is_file())?
    };
    std::path::absolute(found)
        .ok()
        .filter(|path| path.is_file())
}

/// Returns the path that a link's target means.
fn beside(link: &Path, target: &Path) -> PathBuf {
    let mut path = link.parent().unwrap_or(link).to_owned();
    for part in target.components() {
        if part == std::path::Component::ParentDir {
            path.pop();
        } else {
            path.push(part);
        }
    }
    path
}

/// Returns the virtual environment, version manager or package tree that holds a program.
fn installation_of(program: &Path) -> Option<PathBuf> {
    if let Some(packages) = program
        .ancestors()
        .filter(|it| it.ends_with("node_modules"))
        .last()
    {
        return Some(packages.into());
    }
    let folder = program.parent()?;
    let root = folder.parent()?;
    let is_installation =
        folder.ends_with("shims") || folder.ends_with("bin") && root.join("lib").is_dir();

    // A project or a home folder may be laid out like one, and holds much else.
    let home = std::env::home_dir().unwrap_or_default();
    let holds_more =
        home.join(".local").starts_with(root) || std::env::current_dir().ok()?.starts_with(root);
    (is_installation && !holds_more).then(|| root.into())
}

/// Returns where `pip install --user` puts packages, if the program is Python.
fn user_packages_of(program: &Path) -> Option<PathBuf> {
    let name = program.file_name()?.to_str()?;
    let packages = std::env::home_dir()?.join(".local/lib").join(name);
    (name.starts_with("python3.") && packages.is_dir()).then_some(packages)
}

/// Reads a script's `#!` line, also in the form `#!/usr/bin/env NAME`.
fn interpreter_of(script: &Path) -> Option<String> {
    let mut line = String::new();
    let start = std::fs::File::open(script).ok()?.take(256);
    BufReader::new(start).read_line(&mut line).ok()?;
    let mut words = line.strip_prefix("#!")?.split_whitespace();
    let interpreter = words.find(|word| !word.ends_with("/env") && !word.starts_with('-'))?;
    Some(interpreter.into())
}

/// Returns the version that pyenv would choose here, which it could not find from a rollout's folder.
pub(crate) fn pyenv_version() -> Option<String> {
    if let Ok(version) = std::env::var("PYENV_VERSION") {
        return Some(version);
    }
    let here = std::env::current_dir().ok()?;
    let read = |folder: &Path| std::fs::read_to_string(folder.join(".python-version")).ok();
    Some(
        here.ancestors()
            .find_map(read)?
            .split_whitespace()
            .next()?
            .into(),
    )
}
