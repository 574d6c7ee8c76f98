//! Talks to a sandbox's first process, through its stdin and stdout.

use std::collections::HashMap;
use std::io::{Read, Seek};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rllm_common::process::Program;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot};

use crate::shared::messages::{Reply, Request};

/// The program, as `build.rs` made it.
pub(crate) const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));
/// An engine may take this long to remove a container.
const EXIT_LIMIT: Duration = Duration::from_secs(120);
/// No reply is this long, so such a length is some other program's output.
const LONGEST_REPLY: u64 = 1 << 30;

/// The error when a sandbox's first process is gone. That is no fault of the model.
#[derive(Debug, thiserror::Error)]
#[error("the sandbox has ended: {0}")]
pub struct Lost(String);

/// Who waits for which reply. It is `None` once no more can come.
type Waiters = Arc<Mutex<Option<HashMap<u64, oneshot::Sender<Reply>>>>>;

pub(crate) struct Init {
    /// A task writes the requests, so that a call which is dropped leaves none half written.
    requests: Mutex<Option<mpsc::UnboundedSender<Vec<u8>>>>,
    waiters: Waiters,
    next_id: AtomicU64,
    program: Mutex<Option<Program>>,
    /// What it, bubblewrap or the engine has complained of.
    stderr: Mutex<std::fs::File>,
}

impl Init {
    /// Starts a command that ends in the first process. `scratch` stays for as long as that runs.
    pub fn start(mut command: Command, scratch: Arc<TempDir>) -> Result<Self> {
        let name = command.get_program().to_string_lossy().into_owned();
        let (their_stdin, stdin) = std::io::pipe()?;
        let (stdout, their_stdout) = std::io::pipe()?;
        let stderr = tempfile::tempfile()?;
        command
            .stdin(their_stdin)
            .stdout(their_stdout)
            .stderr(Stdio::from(stderr.try_clone()?));
        let program = Program::start(command, Some(scratch));
        let program = program.with_context(|| format!("cannot start `{name}`"))?;

        let waiters: Waiters = Arc::new(Mutex::new(Some(HashMap::new())));
        let (requests, queue) = mpsc::unbounded_channel();
        tokio::spawn(send(
            queue,
            pipe::Sender::from_owned_fd(OwnedFd::from(stdin))?,
        ));
        let stdout = pipe::Receiver::from_owned_fd(OwnedFd::from(stdout))?;
        let receiving = Arc::clone(&waiters);
        tokio::spawn(async move {
            let _ = receive(stdout, &receiving).await;
            *receiving.lock() = None;
        });
        Ok(Self {
            requests: Mutex::new(Some(requests)),
            waiters,
            next_id: AtomicU64::new(0),
            program: Mutex::new(Some(program)),
            stderr: Mutex::new(stderr),
        })
    }

    pub async fn ask(&self, request: Request) -> Result<Reply> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (waiter, reply) = oneshot::channel();
        match (&mut *self.waiters.lock(), &*self.requests.lock()) {
            (Some(waiters), Some(requests)) => {
                waiters.insert(id, waiter);
                let _ = requests.send(request.encode(id));
            }
            _ => drop(waiter),
        }
        let reply = reply.await.map_err(|_| Lost(self.complaints()))?;
        ensure!(reply.error.is_empty(), "{}", reply.error);
        Ok(reply)
    }

    /// Ends the sandbox by closing its stdin. Returns whether it went in good order.
    pub async fn close(&self) -> bool {
        *self.requests.lock() = None;
        let Some(mut program) = self.program.lock().take() else {
            return true;
        };
        let exit = tokio::time::timeout(EXIT_LIMIT, program.wait()).await;
        matches!(exit, Ok(Ok(status)) if status.success())
    }

    fn complaints(&self) -> String {
        let mut file = self.stderr.lock();
        let mut bytes = Vec::new();
        let _ = file.rewind();
        let _ = file.by_ref().take(2 << 10).read_to_end(&mut bytes);
        match String::from_utf8_lossy(&bytes).trim() {
            "" => "its first process was killed".into(),
            complaints => complaints.into(),
        }
    }
}

async fn send(mut queue: mpsc::UnboundedReceiver<Vec<u8>>, mut stdin: pipe::Sender) {
    while let Some(request) = queue.recv().await
        && stdin.write_all(&request).await.is_ok()
    {}
}

async fn receive(mut stdout: pipe::Receiver, waiters: &Waiters) -> Result<()> {
    loop {
        let length = stdout.read_u64_le().await?;
        ensure!(length <= LONGEST_REPLY, "that is no reply");
        let mut body = Vec::new();
        (&mut stdout).take(length).read_to_end(&mut body).await?;
        let (id, reply) = Reply::decode(&body)?;
        if let Some(waiter) = waiters
            .lock()
            .as_mut()
            .and_then(|waiters| waiters.remove(&id))
        {
            let _ = waiter.send(reply);
        }
    }
}
