//! Runs a program, feeds it its input, and keeps the end of its output.

use std::collections::VecDeque;
use std::pin::pin;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::future::{join3, maybe_done};
use rllm_common::process::{OutputPipe, Program};
use rllm_sandbox::Output;
use rllm_trainer_core::Retry;
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{ChildStdin, Command};

/// `EX_TEMPFAIL` of `sysexits.h`, with which a program asks to be tried again.
const TEMPORARY_FAILURE: i32 = 75;
const NOT_STARTED: &str = "it could not be started";
const STDOUT_BYTES: usize = 1 << 20;
const STDERR_BYTES: usize = 2 << 10;
/// How long output is awaited after the exit. Only a process that left the group can still hold the
/// pipes.
const LINGER: Duration = Duration::from_secs(2);

/// Runs the command with `input` on its stdin. If the call is dropped, the program is asked to
/// end, and keeps its `scratch` folder until it has.
pub(crate) async fn run(
    mut command: Command,
    input: impl Iterator<Item = Vec<u8>>,
    scratch: Option<Arc<TempDir>>,
) -> Result<Output> {
    let stdout_pipe = OutputPipe::new().context(NOT_STARTED)?;
    let stderr_pipe = OutputPipe::new().context(NOT_STARTED)?;
    command
        .stdin(Stdio::piped())
        .stdout(stdout_pipe.theirs)
        .stderr(stderr_pipe.theirs);
    let mut program = Program::start(command.into_std(), scratch).context(NOT_STARTED)?;
    let stdin = program.take_stdin().map(ChildStdin::from_std).transpose()?;

    let mut stdout = Tail::new(STDOUT_BYTES);
    let mut stderr = Tail::new(STDERR_BYTES);
    let pipes = join3(
        feed(stdin, input),
        stdout.read(stdout_pipe.ours),
        stderr.read(stderr_pipe.ours),
    );
    let status = wait(program, pipes).await?;

    Ok(Output {
        status,
        has_timed_out: false,
        stdout: stdout.text(),
        dropped_bytes: stdout.dropped,
        stderr: stderr.text(),
    })
}

/// Makes an error of an exit status other than 0, which holds the end of stderr.
pub(crate) fn check_status(output: Output) -> Result<Output> {
    let status = output.status;
    if status.success() {
        return Ok(output);
    }
    let start = output.stderr.len().saturating_sub(STDERR_BYTES);
    let error = match output.stderr[output.stderr.ceil_char_boundary(start)..].trim() {
        "" => anyhow!("it ended with {status}, and wrote nothing to stderr"),
        stderr => anyhow!("it ended with {status}; its stderr ends: {stderr}"),
    };
    if status.code() == Some(TEMPORARY_FAILURE) {
        return Err(error.context(Retry));
    }
    Err(error)
}

async fn feed(stdin: Option<ChildStdin>, input: impl Iterator<Item = Vec<u8>>) {
    let Some(mut stdin) = stdin else { return };
    for chunk in input {
        // The program need not read its input.
        if stdin.write_all(&chunk).await.is_err() {
            return;
        }
    }
}

/// Serves the pipes until the program exits, and then drains them.
async fn wait(mut program: Program, pipes: impl Future) -> std::io::Result<ExitStatus> {
    // `maybe_done` lets the pipes be awaited again after they have finished.
    let mut pipes = pin!(maybe_done(pipes));
    let status = tokio::select! {
        status = program.wait() => status,
        () = &mut pipes => program.wait().await,
    };
    let _ = tokio::time::timeout(LINGER, pipes).await;
    status
}

/// The last bytes that came through a pipe.
struct Tail {
    bytes: VecDeque<u8>,
    limit: usize,
    dropped: usize,
}

impl Tail {
    fn new(limit: usize) -> Self {
        Self {
            bytes: VecDeque::new(),
            limit,
            dropped: 0,
        }
    }

    async fn read(&mut self, mut pipe: impl AsyncRead + Unpin) {
        let mut buffer = vec![0; 16 << 10];
        while let Ok(count @ 1..) = pipe.read(&mut buffer).await {
            self.bytes.extend(&buffer[..count]);
            let excess = self.bytes.len().saturating_sub(self.limit);
            self.bytes.drain(..excess);
            self.dropped += excess;
        }
    }

    fn text(&mut self) -> String {
        String::from_utf8_lossy(self.bytes.make_contiguous()).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shell(script: &str) -> Result<Output> {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        check_status(run(command, std::iter::once(vec![b'x'; 1 << 20]), None).await?)
    }

    #[tokio::test]
    async fn output_is_bounded_and_unread_input_does_not_block() {
        let output = shell("head -c 3000000 /dev/zero; printf end")
            .await
            .unwrap();
        assert!(output.stdout.ends_with("end"));
        assert_eq!(
            (output.stdout.len(), output.dropped_bytes),
            (STDOUT_BYTES, 3_000_003 - STDOUT_BYTES)
        );
    }

    #[tokio::test]
    async fn a_failure_shows_stderr_and_a_child_left_behind_does_not_hold_it_up() {
        let error = shell("sleep 600 & echo broken >&2; exit 3")
            .await
            .err()
            .unwrap()
            .to_string();
        assert!(error.contains("3") && error.ends_with("broken"), "{error}");
    }
}
