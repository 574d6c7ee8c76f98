//! Works on the sandbox's files from inside, where no link can lead out of it.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{Error, ErrorKind, Read, Result};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::messages::Reply;
use crate::user::User;
use crate::{files, system};

/// The trainer's user and group, as they are known in here.
static OWNER: OnceLock<(u32, u32)> = OnceLock::new();
static STARTED: OnceLock<SystemTime> = OnceLock::new();

/// Notes the time, and who owns the shared folder before a command can change that.
pub fn note_start(shared: &Path) -> Result<()> {
    let found = shared.metadata()?;
    OWNER.get_or_init(|| (found.uid(), found.gid()));
    // Files get their times from a coarser clock.
    STARTED.get_or_init(|| SystemTime::now() - Duration::from_millis(10));
    Ok(())
}

/// Lets a folder's owner use it, whatever a command has made of its permissions.
pub fn unlock(folder: &Path, needed: u32) -> Result<()> {
    let mode = folder.metadata()?.mode();
    if mode & needed != needed {
        fs::set_permissions(folder, Permissions::from_mode(mode | needed))?;
    }
    Ok(())
}

/// Makes a folder usable again, if a command has removed, replaced or locked it.
pub fn restore(folder: &Path) -> Result<()> {
    if !folder.is_dir() {
        let _ = fs::remove_file(folder);
        fs::create_dir_all(folder)?;
    }
    unlock(folder, 0o700)
}

/// Shows `visit` all that is in the folders, until it returns false. Files may come and go
/// meanwhile, so one that cannot be looked at is passed over.
pub fn survey(folders: &[String], mut visit: impl FnMut(&Path, &Metadata) -> bool) {
    let mut unread: Vec<PathBuf> = folders.iter().map(PathBuf::from).collect();
    while let Some(folder) = unread.pop() {
        let _ = unlock(&folder, 0o500);
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Ok(found) = entry.metadata() else {
                continue;
            };
            if !visit(&entry.path(), &found) {
                return;
            }
            if found.is_dir() && !system::is_read_only(&entry.path()) {
                unread.push(entry.path());
            }
        }
    }
}

/// Removes each link that would show a test its own expected output as the agent's.
pub fn unlink(writable: &[String], forbidden: &[String]) -> Result<()> {
    let mut links = Vec::new();
    survey(writable, |path, found| {
        let changed = UNIX_EPOCH + Duration::new(found.ctime() as u64, found.ctime_nsec() as u32);
        let is_the_images_own = STARTED.get().is_some_and(|started| changed < *started);
        if found.is_symlink() && !is_the_images_own && leads_into(path, forbidden) {
            links.push(PathBuf::from(path));
        }
        true
    });
    for link in links {
        unlock(link.parent().unwrap_or(&link), 0o700)?;
        fs::remove_file(link)?;
    }
    Ok(())
}

fn leads_into(link: &Path, folders: &[String]) -> bool {
    // Through these, a link means something else to each process.
    let target = fs::read_link(link).unwrap_or_default();
    let target = target.to_string_lossy();
    let real = link.canonicalize().unwrap_or_default();
    target.contains("proc/self")
        || target.contains("dev/fd")
        || real.starts_with("/proc")
        || folders.iter().any(|folder| real.starts_with(folder))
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

pub fn read(path: &Path, max_bytes: u64) -> Result<Reply> {
    let mut reply = Reply::default();
    let found = match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(reply),
        found => found?,
    };
    if !found.is_file() {
        return Err(Error::other("it is not a regular file"));
    }
    reply.size = Some(found.len());
    if found.len() <= max_bytes {
        File::open(path)?
            .take(max_bytes)
            .read_to_end(&mut reply.stdout)?;
    }
    Ok(reply)
}

/// Leaves in `shared` what is in `workdir`, without what could mislead a reader outside: pipes,
/// and links that leave the folder, which could lead to the answers.
pub fn hand_over(workdir: &Path, shared: &Path) -> Result<()> {
    restore(workdir)?;
    if workdir != shared {
        clear(shared)?;
        if workdir.canonicalize()? != Path::new("/") {
            files::copy_into(workdir, shared, |_| Ok(()))?;
        }
    }
    give_back(shared)?;

    let mut odd_paths = Vec::new();
    files::walk(shared, |path, found| {
        if !found.is_dir() && !found.is_file() {
            odd_paths.push(PathBuf::from(path));
        }
        Ok(())
    })?;
    for path in odd_paths {
        // Outside, the folder has another path.
        if let Ok(target) = fs::read_link(&path)
            && let Ok(rest) = target.strip_prefix(workdir)
        {
            let up = format!("./{}", "../".repeat(files::depth(&path, shared)));
            fs::remove_file(&path)?;
            symlink(Path::new(&up).join(rest), &path)?;
        }
        if !path.is_symlink() || !files::stays_inside(&path, shared)? {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// Makes all that is in the folder the trainer's own, to read and to remove.
pub fn give_back(shared: &Path) -> Result<()> {
    let Some(&(user, group)) = OWNER.get() else {
        return Ok(());
    };
    let give = |path: &Path, found: &Metadata| {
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
