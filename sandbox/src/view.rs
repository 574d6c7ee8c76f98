//! Which of this machine's paths an isolated sandbox sees.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// What bubblewrap shows of any machine.
const SYSTEM: [&str; 9] = [
    "/usr",
    "/etc",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix/store",
];

/// Whether bubblewrap shows the path as a part of the system.
pub(crate) fn is_in_system(path: &Path) -> bool {
    SYSTEM.iter().any(|folder| path.starts_with(folder))
}

#[derive(Default)]
pub(crate) struct View {
    shown: BTreeSet<PathBuf>,
    /// These are without links, so that they can be found under any name.
    hidden: BTreeSet<PathBuf>,
    /// The working directory, which is hidden unless it is shown by name.
    project: Option<PathBuf>,
}

pub(crate) enum Mount {
    /// The path, read-only.
    Show(PathBuf),
    /// An empty folder in its place.
    HideFolder(PathBuf),
    /// An empty file in its place.
    HideFile(PathBuf),
}

impl Mount {
    pub fn path(&self) -> &Path {
        let (Self::Show(path) | Self::HideFolder(path) | Self::HideFile(path)) = self;
        path
    }
}

impl View {
    /// Shows the system, but for the settings that only root may read.
    pub fn show_system(&mut self) {
        for path in SYSTEM.map(Path::new) {
            if path.exists() {
                self.show(path);
            }
        }
        // A project may lie there too, as in `/usr/src/app`.
        if let Ok(project) = std::env::current_dir()
            && is_in_system(&project)
            && project.components().count() > 3
        {
            self.project = Some(project);
        }
        // It is often a link into `/run`.
        if let Ok(path) = Path::new("/etc/resolv.conf").canonicalize() {
            self.show(&path);
        }
        for entry in walkdir::WalkDir::new("/etc").into_iter().flatten() {
            if entry
                .metadata()
                .is_ok_and(|found| found.permissions().mode() & 0o004 == 0)
            {
                self.hide(entry.path());
            }
        }
    }

    pub fn show(&mut self, path: &Path) {
        self.shown
            .insert(std::path::absolute(path).unwrap_or(path.into()));
    }

    /// Hides a path even if a folder that holds it is shown. What is shown within it stays so.
    pub fn hide(&mut self, path: &Path) {
        self.hidden.extend(path.canonicalize());
    }

    /// Lists the mounts, each after those that it lies in.
    pub fn mounts(&self) -> Vec<Mount> {
        let mut wanted: Vec<Mount> = self.shown.iter().cloned().map(Mount::Show).collect();
        let project = self.project.as_ref().filter(|it| !self.shown.contains(*it));
        for shown in &self.shown {
            let real = shown.canonicalize().unwrap_or(shown.clone());
            for hidden in self.hidden.iter().chain(project) {
                let Ok(rest) = hidden.strip_prefix(&real) else {
                    continue;
                };
                if rest.as_os_str().is_empty() {
                    continue;
                }
                if hidden.is_dir() {
                    wanted.push(Mount::HideFolder(shown.join(rest)));
                } else if hidden.exists() {
                    wanted.push(Mount::HideFile(shown.join(rest)));
                }
            }
        }
        wanted.sort_by(|first, second| first.path().cmp(second.path()));

        // A mount is needed only where it changes what the nearest one above it gives.
        let mut mounts: Vec<Mount> = Vec::new();
        for mount in wanted {
            let above = mounts
                .iter()
                .rfind(|above| mount.path().starts_with(above.path()));
            let is_shown_so_far = matches!(above, Some(Mount::Show(_)));
            let is_repeated = above.is_some_and(|above| above.path() == mount.path());
            if is_shown_so_far != matches!(mount, Mount::Show(_)) && !is_repeated {
                mounts.push(mount);
            }
        }
        mounts
    }

    pub fn hidden_in(&self, folder: &Path) -> Option<&Path> {
        let real = folder.canonicalize().ok()?;
        self.hidden
            .iter()
            .map(PathBuf::as_path)
            .find(|path| path.starts_with(&real))
    }

    /// Returns a hidden path that is shown all the same, since it was asked for by name.
    pub fn conflict(&self) -> Option<&Path> {
        let is_hidden = |path: &&PathBuf| {
            path.canonicalize()
                .is_ok_and(|real| self.hidden.contains(&real))
        };
        self.shown.iter().find(is_hidden).map(PathBuf::as_path)
    }
}
