//! Works on the sandbox's files from inside, where no link can lead out of it.

use std::fs::{self, File, Permissions};
use std::io::{Error, ErrorKind, Read, Result};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::files;
use crate::messages::Reply;
use crate::user::User;

/// The trainer's user and group, as they are known in here.
static OWNER: OnceLock<(u32, u32)> = OnceLock::new();

/// Notes who owns the shared folder, before a command can change that.
pub fn note_owner(shared: &Path) -> Result<()> {
    let found = shared.metadata()?;
    OWNER.get_or_init(|| (found.uid(), found.gid()));
    Ok(())
}

/// Lets a folder's owner look into it, whatever a command has made of its permissions.
pub fn unlock(folder: &Path) -> Result<()> {
    let mode = folder.metadata()?.mode();
    if mode & 0o500 != 0o500 {
        fs::set_permissions(folder, Permissions::from_mode(mode | 0o500))?;
    }
    Ok(())
}

pub fn copy(from: &Path, to: &Path, user: &str) -> Result<()> {
    let user = User::find(user)?;
    files::copy_into(from, to, |copy| match &user {
        Some(user) => lchown(copy, Some(user.id), Some(user.group)),
        None => Ok(()),
    })
}

pub fn clear(path: &Path) -> Result<()> {
    // A command may have put a file or a link in the place of any of these folders.
    for folder in path.ancestors() {
        if folder.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
            fs::remove_file(folder)?;
        }
    }
    fs::create_dir_all(path)?;
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?;
        } else {
            fs::remove_file(entry.path())?;
        }
    }
    fs::set_permissions(path, Permissions::from_mode(0o777))
}

/// The reply's `status` is 1 if there is no such file.
pub fn read(path: &Path, max_bytes: u64) -> Result<Reply> {
    let mut reply = Reply::default();
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => reply.status = 1,
        Err(error) => return Err(error),
        Ok(found) if !found.is_file() => return Err(Error::other("it is not a regular file")),
        Ok(found) if found.len() > max_bytes => reply.dropped = found.len(),
        Ok(_) => drop(
            File::open(path)?
                .take(max_bytes)
                .read_to_end(&mut reply.stdout)?,
        ),
    }
    Ok(reply)
}

/// Leaves in `shared` what is in `workdir`, without what could mislead a reader outside: pipes,
/// and links that leave the folder, which could lead to the answers.
pub fn hand_over(workdir: &Path, shared: &Path) -> Result<()> {
    if workdir != shared {
        clear(shared)?;
        if workdir.canonicalize()? != Path::new("/") {
            files::copy_into(workdir, shared, |_| Ok(()))?;
        }
    }
    give_back(shared)?;

    let mut unsafe_paths = Vec::new();
    files::walk(shared, |path, found| {
        let is_safe =
            found.is_dir() || found.is_file() || found.is_symlink() && stays_inside(path, shared)?;
        if !is_safe {
            unsafe_paths.push(PathBuf::from(path));
        }
        Ok(())
    })?;
    unsafe_paths.iter().try_for_each(fs::remove_file)
}

/// Whether a link is relative, and climbs only at its start and no higher than `root`. Then it
/// stays inside wherever the folder is, as long as all other links do.
fn stays_inside(link: &Path, root: &Path) -> Result<bool> {
    use std::path::Component::{CurDir, Normal, ParentDir};
    let target = fs::read_link(link)?;
    let mut parts = target
        .components()
        .filter(|part| *part != CurDir)
        .peekable();
    let mut folders_below_root = link.components().count() - root.components().count() - 1;
    while folders_below_root > 0 && parts.next_if_eq(&ParentDir).is_some() {
        folders_below_root -= 1;
    }
    Ok(parts.all(|part| matches!(part, Normal(_))))
}

/// Makes all that is in the folder the trainer's own, to read and to remove.
pub fn give_back(shared: &Path) -> Result<()> {
    let Some(&(user, group)) = OWNER.get() else {
        return Ok(());
    };
    let give = |path: &Path, found: &fs::Metadata| {
        if found.uid() != user {
            lchown(path, Some(user), Some(group))?;
        }
        let needed = if found.is_dir() { 0o700 } else { 0o400 };
        if !found.is_symlink() && found.mode() & needed != needed {
            fs::set_permissions(path, Permissions::from_mode(found.mode() & 0o777 | needed))?;
        }
        Ok(())
    };
    give(shared, &shared.metadata()?)?;
    files::walk(shared, give)
}
