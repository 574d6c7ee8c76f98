//! Walks and copies folders, and never follows a link in them.

use std::fs::{self, File, Metadata, Permissions};
use std::io::Result;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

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
            copy_file(path, &copy)?;
        } else {
            return Ok(());
        }
        finish(&copy)
    })
}

/// The copy can be written to, and keeps its time, by which tools such as `make` go.
pub fn copy_file(from: &Path, to: &Path) -> Result<()> {
    let found = from.metadata()?;
    fs::copy(from, to)?;
    fs::set_permissions(
        to,
        Permissions::from_mode(found.permissions().mode() & 0o777 | 0o600),
    )?;
    File::open(to)?.set_modified(found.modified()?)
}

/// Whether a link is relative, and climbs only at its start and no higher than `root`. Then it
/// stays inside wherever the folder is, as long as all other links do.
pub fn stays_inside(link: &Path, root: &Path) -> Result<bool> {
    let target = fs::read_link(link)?;
    let mut parts = target
        .components()
        .filter(|part| *part != Component::CurDir)
        .peekable();
    for _ in 0..depth(link, root) {
        parts.next_if_eq(&Component::ParentDir);
    }
    Ok(parts.all(|part| matches!(part, Component::Normal(_))))
}

/// Counts the folders between `root` and a path in it.
pub fn depth(path: &Path, root: &Path) -> usize {
    path.components().count() - root.components().count() - 1
}
