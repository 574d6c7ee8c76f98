//! Runs the commands that a Python agent gives to its sandbox. `rllm_train/sandbox.py` sends them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rllm_sandbox::{Command, Sandbox};
use rllm_trainer_core::AgentConfig;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::size::MAX_TEXT_BYTES;
use crate::variables;

/// It serves until it is dropped, so nothing can start in the sandbox after the agent's call.
pub(super) struct Handle {
    description: Value,
    _serving: AbortOnDropHandle<()>,
}

#[derive(Deserialize)]
struct Request {
    command: Line,
    stdin: String,
    timeout_s: Option<f64>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Line {
    Script(String),
    Words(Vec<String>),
}

impl Handle {
    /// Returns `None` if the rollout has no sandbox.
    pub fn open(config: &AgentConfig) -> Result<Option<Self>> {
        let Some(sandbox) = &config.sandbox else {
            return Ok(None);
        };
        // This lies beside the rollout's folder, where an isolated sandbox cannot see it.
        let socket = sandbox.folder().with_file_name("handle");
        let listener = UnixListener::bind(&socket)
            .with_context(|| format!("cannot listen at {}", socket.display()))?;
        let serving = serve(listener, Arc::clone(sandbox), config.clone());
        Ok(Some(Self {
            description: json!({"workdir": sandbox.workdir(), "socket_path": socket.to_string_lossy()}),
            _serving: AbortOnDropHandle::new(tokio::spawn(serving)),
        }))
    }

    /// The fields of Python's `Sandbox`.
    pub fn description(&self) -> &Value {
        &self.description
    }
}

async fn serve(listener: UnixListener, sandbox: Arc<Sandbox>, config: AgentConfig) {
    let mut commands = JoinSet::new();
    while let Ok((mut connection, _)) = listener.accept().await {
        while commands.try_join_next().is_some() {}
        let sandbox = Arc::clone(&sandbox);
        let config = config.clone();
        commands.spawn(async move {
            let outcome = run(&mut connection, &sandbox, &config).await;
            let reply = outcome.unwrap_or_else(|error| json!({"error": format!("{error:#}")}));
            connection.write_all(format!("{reply}\n").as_bytes()).await
        });
    }
}

async fn run(
    connection: &mut UnixStream,
    sandbox: &Sandbox,
    config: &AgentConfig,
) -> Result<Value> {
    let mut line = String::new();
    BufReader::new(connection.take(MAX_TEXT_BYTES as u64))
        .read_line(&mut line)
        .await?;
    let request: Request = serde_json::from_str(&line).context("cannot read the command")?;
    let mut command = match request.command {
        Line::Script(script) => Command::shell(&script),
        Line::Words(words) => Command::new(words),
    };
    command.variables = variables::for_agent_in(sandbox, config);
    command.input = request.stdin.into_bytes();
    command.timeout = request
        .timeout_s
        .map(Duration::try_from_secs_f64)
        .transpose()?;
    let output = sandbox.run(command).await?;
    Ok(json!({
        "exit_code": output.exit_code(),
        "stdout": output.stdout,
        "stderr": output.stderr,
        "timed_out": output.has_timed_out,
    }))
}
