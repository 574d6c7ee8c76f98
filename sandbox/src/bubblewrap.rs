//! The command line that starts a sandbox with bubblewrap.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use crate::layout::{INIT, Layout, Place};
use crate::view::Mount;

pub(crate) fn command(
    init: &Path,
    layout: &Layout,
    mounts: &[Mount],
    has_network: bool,
) -> Command {
    let mut command = Command::new("bwrap");
    command.args(["--unshare-all", "--unshare-user", "--cap-drop", "ALL"]);
    // Without a session of its own, a command could type into the user's terminal.
    command.args([
        "--new-session",
        "--as-pid-1",
        "--clearenv",
        "--hostname",
        "sandbox",
    ]);
    if has_network {
        command.arg("--share-net");
    }

    command.args(["--proc", "/proc", "--dev", "/dev"]);
    for place in [
        Place::Work,
        Place::Home,
        Place::Temporary,
        Place::SharedMemory,
    ] {
        command
            .arg("--bind")
            .arg(layout.outside(place))
            .arg(place.inside());
    }
    for place in [Place::Given, Place::Tests] {
        command
            .arg("--ro-bind")
            .arg(layout.outside(place))
            .arg(place.inside());
    }
    command.arg("--ro-bind").arg(init).arg(INIT);
    for mount in mounts {
        match mount {
            Mount::Show(path) => command.arg("--ro-bind").args([path, path]),
            Mount::HideFolder(path) => command.arg("--tmpfs").arg(path),
            Mount::HideFile(path) => command.args(["--ro-bind", "/dev/null"]).arg(path),
        };
    }

    // These lie in memory, where no limit would count what is written.
    for mount in mounts {
        if let Mount::HideFolder(path) = mount {
            command.arg("--remount-ro").arg(path);
        }
    }
    command.args([
        "--remount-ro",
        "/dev",
        "--remount-ro",
        "/",
        "--chdir",
        "/",
        INIT,
    ]);
    command
}

/// The variables that every command gets. None of them holds a secret.
pub(crate) fn variables() -> BTreeMap<String, String> {
    let mut variables = BTreeMap::from([
        ("HOME".into(), Place::Home.inside().into()),
        ("LANG".into(), "C.UTF-8".into()),
        ("PATH".into(), "/usr/local/bin:/usr/bin:/bin".into()),
    ]);
    // These choose the same interpreter as outside.
    for name in ["PATH", "LD_LIBRARY_PATH"] {
        if let Ok(value) = std::env::var(name) {
            variables.insert(name.into(), value);
        }
    }
    if let Some(home) = std::env::home_dir() {
        variables.insert(
            "PYTHONUSERBASE".into(),
            format!("{}/.local", home.display()),
        );
    }
    variables
}
