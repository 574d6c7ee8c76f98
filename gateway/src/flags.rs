//! The command line. Flags beat variables, which beat the config file.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Parser};
use rllm_gateway::{GatewayConfig, StoreKind, WorkerConfig, WorkerKind};

/// An OpenAI-compatible gateway that stores every call with its token ids and logprobs.
#[derive(Parser)]
#[command(version, args_override_self = true)]
pub(crate) enum GatewayCommand {
    /// Run the gateway
    Serve(Box<Serve>),
    /// Write traces to stdout as JSON lines, oldest first
    Export(Export),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub(crate) struct Serve {
    /// The address to listen on; beyond loopback it needs keys [default: 127.0.0.1]
    #[arg(long, env = "RLLM_GATEWAY_HOST")]
    host: Option<String>,
    /// 0 picks a free port [default: 9090]
    #[arg(long, env = "RLLM_GATEWAY_PORT")]
    port: Option<u16>,
    /// The trace database [default: traces.db]
    #[arg(long, env = "RLLM_GATEWAY_DB_PATH", value_name = "FILE")]
    db_path: Option<PathBuf>,
    /// Where traces are kept [default: sqlite]
    #[arg(long, env = "RLLM_GATEWAY_STORE", ignore_case = true)]
    store: Option<StoreKind>,
    /// An inference server; may be repeated, and replaces the config file's
    #[arg(long, value_name = "URL")]
    worker: Vec<String>,
    /// The protocol of each --worker [default: detected, else vllm]
    #[arg(long, requires = "worker", ignore_case = true)]
    worker_kind: Option<WorkerKind>,
    /// The API key of each --worker
    #[arg(
        long,
        env = "RLLM_GATEWAY_WORKER_KEY",
        hide_env_values = true,
        value_name = "KEY"
    )]
    worker_key: Option<String>,
    /// A YAML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Replaces the model that clients ask for
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Render prompts with this model's chat template, send workers ids, and continue each
    /// session's exact tokens
    #[arg(long, value_name = "NAME|DIR")]
    tokenizer: Option<String>,
    /// The same as --tokenizer with the name in --model
    #[arg(long)]
    cumulative_token_mode: bool,
    /// A key for agents, which reaches inference only
    #[arg(
        long,
        env = "RLLM_GATEWAY_API_KEY",
        hide_env_values = true,
        value_name = "KEY"
    )]
    api_key: Option<String>,
    /// A key that reaches everything
    #[arg(
        long,
        env = "RLLM_GATEWAY_ADMIN_KEY",
        hide_env_values = true,
        value_name = "KEY"
    )]
    admin_key: Option<String>,
    /// Listen beyond loopback with no key, so that anyone who can connect can read and delete
    /// every trace
    #[arg(long)]
    allow_unauthenticated: bool,
    /// Delete sessions that have been idle for this long
    #[arg(long, value_name = "DAYS")]
    retention_days: Option<f64>,
    /// Delete the idlest sessions to stay under this size
    #[arg(long, value_name = "MB")]
    retention_mb: Option<f64>,
    /// error, warning, info or debug [default: info]
    #[arg(long, env = "RLLM_GATEWAY_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<String>,
    /// Accepted for rLLM's sake; prompts are rendered from the model's own template
    #[arg(long, hide = true)]
    renderer_family: Option<String>,
}

#[derive(Args)]
pub(crate) struct Export {
    /// The trace database; a gateway may be running on it
    #[arg(
        long,
        env = "RLLM_GATEWAY_DB_PATH",
        default_value = "traces.db",
        value_name = "FILE"
    )]
    pub db_path: PathBuf,
    /// Only this session; may be repeated
    #[arg(long, value_name = "UID")]
    pub session: Vec<String>,
    /// Only traces stored since this Unix time
    #[arg(long, value_name = "SECONDS")]
    pub since: Option<f64>,
    /// Also aborted and failed calls
    #[arg(long)]
    pub all: bool,
    /// What a line holds
    #[arg(long, value_enum, default_value = "traces")]
    pub format: ExportFormat,
    /// With --format chat, only conversations that have at least this reward
    #[arg(long, value_name = "REWARD", allow_negative_numbers = true)]
    pub min_reward: Option<f64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum ExportFormat {
    /// One call, with its token ids
    Traces,
    /// One conversation, with its tools and its reward
    Chat,
}

impl Serve {
    /// The config file's settings, with each flag that was given in place of the file's value.
    pub fn resolve(self) -> Result<GatewayConfig> {
        let mut config = match &self.config {
            Some(path) => GatewayConfig::from_file(path)?,
            None => GatewayConfig::default(),
        };

        config.host = self.host.unwrap_or(config.host);
        config.port = self.port.unwrap_or(config.port);
        config.store = self.store.unwrap_or(config.store);
        config.log_level = self.log_level.unwrap_or(config.log_level);
        config.db_path = self.db_path.or(config.db_path);
        config.model = self.model.or(config.model);
        config.tokenizer = self.tokenizer.or(config.tokenizer);
        config.cumulative_token_mode |= self.cumulative_token_mode;
        config.api_key = self.api_key.or(config.api_key);
        config.admin_key = self.admin_key.or(config.admin_key);
        config.retention_days = self.retention_days.or(config.retention_days);
        config.retention_mb = self.retention_mb.or(config.retention_mb);
        config.allow_unauthenticated |= self.allow_unauthenticated;

        ensure!(
            self.worker_key.is_none() || !self.worker.is_empty(),
            "--worker-key goes with --worker; \
             a worker in the config file has an `api_key` of its own"
        );
        if !self.worker.is_empty() {
            config.workers = self.worker.into_iter().map(WorkerConfig::new).collect();
            for worker in &mut config.workers {
                worker.kind = self.worker_kind;
                worker.api_key = self.worker_key.clone();
            }
        }
        Ok(config)
    }
}
