//! Runs one command, and keeps the end of its output. What it leaves in the background runs on.

use std::collections::VecDeque;
use std::io::{Error, Read, Result, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use crate::messages::{Reply, Run, Start};
use crate::system::{self, SIGKILL};
use crate::user::User;
use crate::{children, folders, limits};

const KEPT_BYTES: usize = 1 << 20;
/// No pipe holds more, so anything further was written after the command's exit.
const LARGEST_PIPE_BYTES: usize = 1 << 20;

#[derive(Default)]
struct Tail {
    bytes: VecDeque<u8>,
    dropped: usize,
}

pub fn run(run: Run, start: &Start) -> Result<Reply> {
    let breaches = limits::breaches();
    let (mut child, exit) = children::start(&mut build(&run, start)?)?;
    let has_exited = Arc::new(AtomicBool::new(false));
    let stdout = collect(child.stdout.take(), &has_exited)?;
    let stderr = collect(child.stderr.take(), &has_exited)?;
    if let Some(mut stdin) = child.stdin.take() {
        // The command need not read its input.
        system::spawn(move || drop(stdin.write_all(&run.input)))?;
    }

    let mut reply = wait(&child, &exit, run.timeout_ms)?;
    has_exited.store(true, Ordering::SeqCst);
    let stdout = stdout.recv().unwrap_or_default();
    reply.dropped = stdout.dropped as u64;
    reply.stdout = stdout.bytes.into();
    reply.stderr = stderr.recv().unwrap_or_default().bytes.into();
    if let Some(message) = limits::breach_since(breaches) {
        reply.stderr.extend(format!("\n{message}\n").bytes());
    }
    Ok(reply)
}

fn build(run: &Run, start: &Start) -> Result<Command> {
    let Some((program, arguments)) = run.words.split_first() else {
        return Err(Error::other("the command is empty"));
    };
    folders::restore(start.workdir.as_ref())?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .current_dir(&start.workdir)
        .env("PWD", &start.workdir)
        .process_group(0)
        .stdin(if run.input.is_empty() {
            Stdio::null()
        } else {
            Stdio::piped()
        })
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    if let Some(user) = User::find(&run.user)? {
        command.uid(user.id).gid(user.group).env("HOME", user.home);
    }
    for variable in &run.variables {
        match variable.split_once('=') {
            Some((name, value)) => command.env(name, value),
            None => command.env_remove(variable),
        };
    }
    limits::apply(start, &mut command);
    Ok(command)
}

fn wait(child: &Child, exit: &Receiver<i32>, timeout_ms: u64) -> Result<Reply> {
    let timeout = match timeout_ms {
        0 => Duration::MAX,
        _ => Duration::from_millis(timeout_ms),
    };
    let in_time = exit.recv_timeout(timeout);
    if in_time.is_err() {
        // It may have left its group.
        system::kill(-(child.id() as i32), SIGKILL);
        system::kill(child.id() as i32, SIGKILL);
    }
    let status = in_time.or_else(|_| exit.recv()).map_err(Error::other)?;
    Ok(Reply {
        status: status as u64,
        has_timed_out: in_time.is_err(),
        ..Reply::default()
    })
}

/// Returns the channel on which the end of the output comes, once the command has exited.
fn collect(
    pipe: Option<impl Read + AsRawFd + Send + 'static>,
    has_exited: &Arc<AtomicBool>,
) -> Result<Receiver<Tail>> {
    let mut pipe = pipe.ok_or_else(|| Error::other("the command has no pipe"))?;
    let has_exited = Arc::clone(has_exited);
    let (sender, tail) = channel();
    system::spawn(move || {
        let _ = sender.send(read_until_exit(&mut pipe, &has_exited));
        // A server that the command left behind must not block, or die of a closed pipe.
        let _ = std::io::copy(&mut pipe, &mut std::io::sink());
    })?;
    Ok(tail)
}

fn read_until_exit(pipe: &mut (impl Read + AsRawFd), has_exited: &AtomicBool) -> Tail {
    let mut tail = Tail::default();
    let mut buffer = vec![0; 16 << 10];
    let mut bytes_after_exit = 0;
    while bytes_after_exit < LARGEST_PIPE_BYTES {
        let is_over = has_exited.load(Ordering::SeqCst);
        if !system::is_readable(pipe, if is_over { 0 } else { 200 }) {
            if is_over {
                break;
            }
            continue;
        }
        let Ok(count @ 1..) = pipe.read(&mut buffer) else {
            break;
        };
        if is_over {
            bytes_after_exit += count;
        }
        tail.bytes.extend(&buffer[..count]);
        let excess = tail.bytes.len().saturating_sub(KEPT_BYTES);
        tail.bytes.drain(..excess);
        tail.dropped += excess;
    }
    tail
}
