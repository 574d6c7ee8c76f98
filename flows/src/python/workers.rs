//! Calls a Python function on a worker that is free. Each worker is one connection to its server.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rllm_trainer_core::Retry;
use rllm_trainer_core::config::PythonConfig;
use rllm_trainer_core::internal::room::{Readers, SMALL_BYTES, Turn};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use super::server::{Role, Server};
use crate::size::{self, MAX_TEXT_BYTES};

/// How long a server that has hung up is given to tell how it ended.
const EXIT_WAIT: Duration = Duration::from_secs(1);

type Connection = BufReader<UnixStream>;

pub(super) struct Workers {
    pub is_for_rllm: bool,
    /// The file that the function was written in.
    pub file: Option<PathBuf>,
    launcher: Launcher,
    /// Its lock also lets only one connection at a time wait in the server's backlog.
    server: Mutex<Server>,
    idle: Mutex<Vec<Connection>>,
    readers: Readers,
}

struct Launcher {
    role: Role,
    spec: String,
    python: Vec<String>,
    forks: bool,
}

/// The line that opens a connection, and the one that opens each reply.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    is_for_rllm: bool,
    file: Option<PathBuf>,
    printed: String,
    error: Option<String>,
    retry: bool,
    /// Whether the worker is gone.
    has_ended: bool,
}

/// What a function returned. A large reply holds its turn until it is dropped.
pub(super) struct Reply<'a> {
    pub result: String,
    pub printed: String,
    _turn: Turn<'a>,
}

impl Workers {
    pub async fn start(role: Role, spec: &str, config: &PythonConfig) -> Result<Self> {
        let launcher = Launcher {
            role,
            spec: spec.into(),
            python: config.program.clone(),
            forks: match role {
                Role::Agent => config.fork_agent,
                Role::Evaluator | Role::GroupEvaluator => config.fork_evaluator,
            },
        };
        let mut server = launcher.start()?;
        let (_, greeting) = launcher.connect(&mut server).await?;
        Ok(Self {
            is_for_rllm: greeting.is_for_rllm,
            file: greeting.file,
            launcher,
            server: Mutex::new(server),
            idle: Mutex::default(),
            readers: Readers::default(),
        })
    }

    /// Sends a request, given as the chunks of one line. If the call is dropped, so is its
    /// connection, and the server then ends the worker.
    pub async fn call(&self, request: impl IntoIterator<Item = Vec<u8>>) -> Result<Reply<'_>> {
        let mut connection = self.free_worker().await.context(Retry)?;
        for chunk in request.into_iter().chain([b"\n".to_vec()]) {
            // A worker that has died has left the reason to be read.
            if connection.write_all(&chunk).await.is_err() {
                break;
            }
        }

        // Only the server's own end leaves no word, and that takes every call with it.
        let status = read_status(&mut connection).await.context(Retry)?;
        let Some(error) = status.error else {
            let reply = self.read_result(&mut connection, status.printed).await?;
            self.idle.lock().await.push(connection);
            return Ok(reply);
        };
        if !status.has_ended {
            self.idle.lock().await.push(connection);
        }
        let error = anyhow!(error);
        Err(if status.retry {
            error.context(Retry)
        } else {
            error
        })
    }

    async fn free_worker(&self) -> Result<Connection> {
        while let Some(connection) = self.idle.lock().await.pop() {
            // An idle worker has nothing to say, unless it has died.
            let heard = connection.get_ref().try_read(&mut [0]);
            if heard.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock) {
                return Ok(connection);
            }
        }
        let mut server = self.server.lock().await;
        let mut connected = self.launcher.connect(&mut server).await;
        if connected.is_err() && server.program.is_some() {
            *server = self.launcher.start()?;
            connected = self.launcher.connect(&mut server).await;
        }
        Ok(connected?.0)
    }

    async fn read_result(&self, connection: &mut Connection, printed: String) -> Result<Reply<'_>> {
        let mut line = Vec::new();
        let mut turn = None;
        connection
            .take(SMALL_BYTES as u64)
            .read_until(b'\n', &mut line)
            .await?;
        if !line.ends_with(b"\n") {
            turn = self.readers.turn().await;
            connection
                .take(MAX_TEXT_BYTES as u64)
                .read_until(b'\n', &mut line)
                .await?;
        }
        size::check_text(line.len() as u64).context("cannot read what it returned")?;
        if !line.ends_with(b"\n") {
            return Err(anyhow!("its worker ended while it replied").context(Retry));
        }
        Ok(Reply {
            result: String::from_utf8(line)?,
            printed,
            _turn: turn,
        })
    }
}

impl Launcher {
    fn start(&self) -> Result<Server> {
        Server::start(self.role, &self.spec, &self.python)
    }

    /// The server greets a connection once it has imported the function.
    async fn connect(&self, server: &mut Server) -> Result<(Connection, Status)> {
        let greeted = async {
            let mut connection = BufReader::new(UnixStream::connect(&server.socket).await?);
            let greeting = read_status(&mut connection).await?;
            anyhow::Ok((connection, greeting))
        };
        let (mut connection, greeting) = match greeted.await {
            Ok(greeted) => greeted,
            Err(error) => return Err(explain(error, server).await),
        };
        if let Some(error) = greeting.error {
            bail!("{error}");
        }
        connection
            .write_all(if self.forks { b"f" } else { b"t" })
            .await?;
        Ok((connection, greeting))
    }
}

async fn read_status(connection: &mut Connection) -> Result<Status> {
    let mut line = String::new();
    connection
        .take(SMALL_BYTES as u64)
        .read_line(&mut line)
        .await?;
    serde_json::from_str(&line).map_err(|_| anyhow!("the Python process that holds it has ended"))
}

async fn explain(error: anyhow::Error, server: &mut Server) -> anyhow::Error {
    if let Some(program) = &mut server.program
        && let Ok(Ok(status)) = tokio::time::timeout(EXIT_WAIT, program.wait()).await
    {
        return anyhow!("Python ended with {status}; it must be 3.10 or later (`python.program`)");
    }
    error
}
