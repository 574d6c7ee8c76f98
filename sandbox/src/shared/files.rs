//! Walks and copies folders, and never follows a link in them.

use std::fs::{self, Metadata};
use std::io::Result;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

/// Shows `visit` all that is in `root`, each folder before what it holds.
pub fn walk(root: &Path, mut visit: impl FnMut(&Path, &Metadata) -> Result<()>) -> Result<()> {
    let mut folders = vec![PathBuf::from(root)];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let found = entry.metadata()?;
            visit(&entry.path(), &found)?;
            if found.is_dir() {
                folders.push(entry.path());
            }
        }
    }
    Ok(())
}

/// Copies the files, folders and links in `from` into `to`, and shows each copy to `finish`.
pub fn copy_into(from: &Path, to: &Path, finish: impl Fn(&Path) -> Result<()>) -> Result<()> {
    fs::create_dir_all(to)?;
    walk(from, |path, found| {
        let copy = to.join(path.strip_prefix(from).unwrap_or(path));
        if copy.symlink_metadata().is_ok_and(|old| !old.is_dir()) {
            fs::remove_file(&copy)?;
        }
        if found.is_dir() {
            fs::create_dir_all(&copy)?;
        } else if found.is_symlink() {
            symlink(fs::read_link(path)?, &copy)?;
        } else if found.is_file() {
            fs::copy(path, &copy)?;
        } else {
            return Ok(());
        }
        finish(&copy)
    })
}
