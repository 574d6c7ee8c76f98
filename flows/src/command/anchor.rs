//! Gives a command line's paths their absolute form, since it will start in a rollout's folder.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rllm_sandbox::files_of_program;

use super::line::{CommandLine, SCRIPT_ENDINGS};

impl CommandLine {
    /// Anchors an agent's program, its script, and the paths that lie in one of `shown`. Returns
    /// what a sandbox must show of this machine. An image brings its own interpreters.
    pub fn anchor_for_agent(&mut self, shown: &[String], has_image: bool) -> Vec<PathBuf> {
        let own_program = self.anchor_program();
        let mut needed = if has_image {
            Vec::from_iter(own_program)
        } else {
            self.installations()
        };

        let is_script = |word: &&mut String| SCRIPT_ENDINGS.iter().any(|it| word.ends_with(it));
        if let Some(script) = self.arguments.iter_mut().find(is_script).and_then(anchor) {
            let mut packages = script.ancestors().map(|folder| folder.join("node_modules"));
            needed.extend(packages.find(|folder| folder.is_dir()));
            needed.push(script);
        }

        let shown: Vec<_> = shown.iter().flat_map(std::path::absolute).collect();
        for word in &mut self.arguments {
            let path = std::path::absolute(path_in(word)).unwrap_or_default();
            if names_file(word) && shown.iter().any(|folder| path.starts_with(folder)) {
                anchor(word);
            }
        }
        needed
    }

    /// Anchors each of an evaluator's own files, so that one which the agent has made under the same
    /// name is never taken for it. Returns those files.
    pub fn anchor_for_evaluator(&mut self) -> Result<Vec<PathBuf>> {
        self.anchor_program();
        let mut files = Vec::new();
        if self.program.contains('/') && names_file(&self.program) {
            files.push(self.program.clone().into());
        }
        for word in &mut self.arguments {
            if names_file(word) {
                files.extend(anchor(word));
                continue;
            }
            for inner in words_in(word) {
                ensure!(
                    Path::new(&inner).is_absolute() || !Path::new(&inner).is_file(),
                    "inside quotes, {inner} would mean the agent's file and not yours; pass it as \
                     an argument of its own, or write {{workdir}}/{inner}"
                );
            }
        }
        files.sort();
        files.dedup();
        Ok(files)
    }

    /// Returns the installations of the programs that the line names, also after `env` or `sh -c`.
    pub fn installations(&self) -> Vec<PathBuf> {
        let mut needed = files_of_program(&self.program);
        for word in self.arguments.iter().flat_map(|word| words_in(word)) {
            if !word.contains('/') || is_installed(Path::new(&word)) {
                needed.extend(files_of_program(&word));
            }
        }
        needed
    }

    fn anchor_program(&mut self) -> Option<PathBuf> {
        let is_relative_path = self.program.contains('/') && !self.program.starts_with('/');
        is_relative_path
            .then(|| anchor(&mut self.program))
            .flatten()
    }
}

/// A word may be a script for a shell.
fn words_in(word: &str) -> impl Iterator<Item = String> {
    word.split(|letter: char| letter.is_whitespace() || ";|&()<>'\"".contains(letter))
        .map(String::from)
}

/// Returns the word, or the value in `--option=VALUE`.
fn path_in(word: &str) -> &str {
    match word.split_once('=') {
        Some((option, value)) if option.starts_with('-') => value,
        _ => word,
    }
}

/// Whether a word names a file of the user's own. A folder counts only with a slash, since a word
/// such as `test` is as likely a subcommand.
fn names_file(word: &str) -> bool {
    let text = path_in(word);
    let path = Path::new(text);
    let is_folder =
        path.is_relative() && text.contains('/') && path.file_name().is_some() && path.is_dir();
    is_folder || path.is_file() && !is_installed(path) && !path.starts_with("/etc")
}

/// Whether a path is a program of the system or of an environment, which works only where it is.
fn is_installed(path: &Path) -> bool {
    let folder = path.parent().unwrap_or(path);
    let has_library = folder.with_file_name("lib").is_dir();
    folder.ends_with("shims")
        || has_library && (folder.ends_with("bin") || folder.ends_with("sbin"))
}

/// Makes the path in a word absolute, if there is such a path.
fn anchor(word: &mut String) -> Option<PathBuf> {
    let old = path_in(word);
    let path: PathBuf = std::path::absolute(old).ok()?.components().collect();
    if !path.exists() {
        return None;
    }
    word.replace_range(word.len() - old.len().., &path.to_string_lossy());
    Some(path)
}
