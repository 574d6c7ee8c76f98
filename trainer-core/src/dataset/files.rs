//! Finds the files that a dataset's source names: a path, a folder, a glob or an `hf://` address.

mod card;
mod harbor;
mod hub;
mod listing;
mod reasoning_gym;
mod splits;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use self::reasoning_gym::PREFIX as REASONING_GYM;
pub(crate) use self::splits::Purpose;

/// One of a dataset's files.
pub(super) struct DataFile {
    pub path: PathBuf,
    /// What messages call it. It is `None` if the source names just this file.
    pub name: Option<String>,
    /// Removes the file, if it was made for this reading.
    _generated: Option<tempfile::TempPath>,
}

impl DataFile {
    pub fn new(path: PathBuf, name: Option<String>) -> Self {
        Self {
            path,
            name,
            _generated: None,
        }
    }

    fn generated(rows: tempfile::NamedTempFile) -> Self {
        Self {
            path: rows.path().into(),
            name: None,
            _generated: Some(rows.into_temp_path()),
        }
    }
}

/// Returns the files in the order in which their rows are read.
pub(super) async fn find(
    source: &str,
    purpose: Purpose,
    python: &[String],
) -> Result<Vec<DataFile>> {
    let parts = split_list(source);
    if let [only] = parts[..] {
        return find_part(only, purpose, python).await;
    }

    let mut files = Vec::new();
    let mut paths = HashSet::new();
    for part in &parts {
        let found = find_part(part, purpose, python).await;
        for mut file in found.with_context(|| part.to_string())? {
            let name = file.name.get_or_insert_with(|| part.to_string());
            ensure!(paths.insert(file.path.clone()), "it names {name} twice");
            files.push(file);
        }
    }
    let names = files.iter().filter_map(|file| file.name.as_deref());
    splits::warn_if_merged(source, names);
    Ok(files)
}

/// Splits at commas, except in a glob's braces or in the name of something that exists.
fn split_list(source: &str) -> Vec<&str> {
    if !source.contains(',') || Path::new(source).exists() {
        return vec![source];
    }
    let mut is_in_braces = false;
    let parts = source.split(|letter| {
        if matches!(letter, '{' | '}') {
            is_in_braces = letter == '{';
        }
        letter == ',' && !is_in_braces
    });
    let parts = parts.map(str::trim);
    parts.filter(|part| !part.is_empty()).collect()
}

async fn find_part(source: &str, purpose: Purpose, python: &[String]) -> Result<Vec<DataFile>> {
    if let Some(address) = source.strip_prefix("hf://") {
        return hub::download(address, purpose).await;
    }
    if let Some(name) = source.strip_prefix(REASONING_GYM) {
        return Ok(vec![reasoning_gym::generate(name, purpose, python).await?]);
    }
    let path = Path::new(source);
    if path.is_dir() {
        if let Some(file) = harbor::list(path)? {
            return Ok(vec![file]);
        }
        let names = listing::walk(path, usize::MAX)?;
        let chosen = splits::choose(source, names, purpose)?;
        return Ok(files_in(path, chosen));
    }
    if !path.exists() && listing::is_glob(source) {
        return find_glob(source);
    }
    Ok(vec![DataFile::new(path.into(), None)])
}

fn find_glob(glob: &str) -> Result<Vec<DataFile>> {
    // Only the part of the tree that the glob can match is walked.
    let fixed = glob.split(listing::GLOB_MARKS).next().unwrap_or_default();
    let (folder, pattern) = glob.split_at(fixed.rfind('/').map_or(0, |slash| slash + 1));
    let folder = Path::new(if folder.is_empty() { "." } else { folder });
    let depth = if pattern.contains("**") {
        usize::MAX
    } else {
        pattern.split('/').count()
    };
    let names = listing::matching(&listing::walk(folder, depth)?, pattern)?;
    ensure!(!names.is_empty(), "no file matches it");
    splits::warn_if_merged(glob, names.iter().map(String::as_str));
    Ok(files_in(folder, names))
}

fn files_in(folder: &Path, names: Vec<String>) -> Vec<DataFile> {
    let file = |name: String| DataFile::new(folder.join(&name), Some(name));
    names.into_iter().map(file).collect()
}

/// Names a source together with the files that it was found to mean.
pub(super) fn describe(source: &str, files: &[DataFile]) -> String {
    let names: Vec<_> = files
        .iter()
        .filter_map(|file| file.name.as_deref())
        .collect();
    match names[..] {
        [only] => format!("{source} ({only})"),
        [first, .., last] => format!("{source} ({} files, {first} to {last})", names.len()),
        [] => source.into(),
    }
}
