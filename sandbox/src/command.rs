//! A command for a sandbox, and what came of it.

use std::collections::BTreeMap;
use std::process::ExitStatus;
use std::time::Duration;

/// Runs its first argument in bash, or in sh where there is no bash.
const SHELL: &str = r#"command -v bash >/dev/null && exec bash -c "$0"; exec sh -c "$0""#;

/// A command to run in a sandbox's working directory.
#[derive(Debug, Default)]
pub struct Command {
    /// The program and its arguments.
    pub words: Vec<String>,
    /// Changes to the sandbox's variables. `None` removes one.
    pub variables: BTreeMap<String, Option<String>>,
    /// Who runs it in a container, if not the sandbox's user. Empty is the image's own.
    pub user: Option<String>,
    /// Its stdin.
    pub input: Vec<u8>,
    /// After this long it is killed, with its process group.
    pub timeout: Option<Duration>,
}

impl Command {
    /// A command of these words.
    pub fn new(words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            words: words.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// A command that runs a script in a shell.
    pub fn shell(script: &str) -> Self {
        Self::new(["/bin/sh", "-c", SHELL, script])
    }
}

/// How a command ended, and the last MiB of each of its outputs.
#[derive(Debug)]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Whether it was killed at its timeout.
    pub has_timed_out: bool,
    /// The end of stdout.
    pub stdout: String,
    /// How much of stdout came before that.
    pub dropped_bytes: usize,
    /// The end of stderr.
    pub stderr: String,
}

impl Output {
    /// The exit status as a shell gives it, in which a signal counts from 128.
    pub fn exit_code(&self) -> i32 {
        use std::os::unix::process::ExitStatusExt;
        let signalled = 128 + self.status.signal().unwrap_or_default();
        self.status.code().unwrap_or(signalled)
    }

    /// At most this many bytes from the end of stdout and stderr together.
    pub fn tail(&self, bytes: usize) -> String {
        let stderr_bytes = self
            .stderr
            .len()
            .min((bytes / 2).max(bytes.saturating_sub(self.stdout.len())));
        let stdout = end_of(&self.stdout, bytes - stderr_bytes);
        let stderr = end_of(&self.stderr, stderr_bytes);
        format!("{stdout}{stderr}").trim_end().into()
    }
}

/// The last bytes of a text, after a mark if there were more.
fn end_of(text: &str, bytes: usize) -> String {
    match text.ceil_char_boundary(text.len().saturating_sub(bytes)) {
        0 => text.into(),
        start => format!("[…]{}", &text[start..]),
    }
}
