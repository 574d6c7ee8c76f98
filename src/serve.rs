//! `rllm-train serve`: the Tinker API and the APIs of ordinary clients, from the local backend.

#[cfg(feature = "local")]
mod chat;

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::terminal::Terminal;

#[derive(Args)]
pub(crate) struct Serve {
    /// A model, a run, a checkpoint or a PEFT adapter; Tinker's clients ask for it by these very words
    #[arg(long, value_name = "NAME|DIR")]
    model: String,
    /// The address to listen on; beyond loopback it needs a key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 picks a free port
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The key that clients must send; it starts with tml-
    #[arg(
        long,
        env = "TINKER_API_KEY",
        hide_env_values = true,
        value_name = "KEY"
    )]
    api_key: Option<String>,
    /// Where checkpoints are kept
    #[arg(long, default_value = "runs/served", value_name = "DIR")]
    output: PathBuf,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: String,
    /// Settings of the local backend, such as local.kv_cache_gb=20
    #[arg(value_name = "KEY=VALUE")]
    overrides: Vec<String>,
}

#[cfg(feature = "local")]
impl Serve {
    pub async fn run(self, terminal: &Terminal) -> Result<()> {
        use rllm_backend_remote::{ServerConfig, TinkerServer};
        use rllm_trainer_core::BackendProvider;
        use rllm_trainer_core::config::BackendKind;
        use rllm_trainer_core::internal::Resolved;

        let Resolved { config, name } = Resolved::new(&self.backend_config()?).await?;
        anyhow::ensure!(
            config.backend == BackendKind::Local,
            "the weights of {name} are on a server; export them, and serve that model"
        );
        let provider = rllm_backend_tch::LocalProvider::for_command();
        provider.check(&config).await?;

        let key = self.api_key.filter(|key| !key.is_empty());
        // Binding comes before the slow load of the model, so that a port in use fails at once.
        let server = TinkerServer::bind(ServerConfig {
            host: self.host,
            port: self.port,
            api_key: key.clone(),
            model: self.model.clone(),
            folder: self.output,
        })
        .await?
        .over_weights(name);
        let adapters = provider.host(&config).await?;

        let model = &config.model;
        let tokenizer =
            rllm_gateway::ChatTokenizer::load_adapted(&model.name, model.start.as_deref()).await;
        let server = match tokenizer {
            Ok(tokenizer) => {
                let mut policy = rllm_gateway::Policy::new(
                    &self.model,
                    tokenizer.into(),
                    adapters.load(None).await?,
                );
                policy.token_continuation = config.sampling.token_continuation;
                policy.keep_thinking = config.sampling.keep_thinking;
                policy.default_template_variables = config.sampling.chat_template_kwargs;
                server.with_routes(chat::routes(policy, key.as_deref()).await?)
            }
            Err(error) => {
                tracing::warn!("only Tinker's clients can be served: {error:#}");
                server
            }
        };
        let stop = crate::signals::stop_token()?;
        let ready = |address| terminal.print(&format!("listening on http://{address}"));
        server.serve(adapters, stop, ready).await
    }

    fn backend_config(&self) -> Result<rllm_trainer_core::TrainConfig> {
        let defaults = crate::run_defaults::for_rendering(&self.model)?;
        let mut builder = rllm_trainer_core::TrainConfig::builder();
        if let Some(defaults) = &defaults {
            builder = builder.file(defaults.path());
        }
        builder = builder
            .set("model.name", &self.model)
            .set("local.device", &self.device);
        for assignment in &self.overrides {
            anyhow::ensure!(
                assignment.starts_with("local."),
                "serve takes only `local` settings, and not `{assignment}`: its clients decide the \
                 rest"
            );
            builder = builder.assignment(assignment);
        }
        builder.build()
    }
}

#[cfg(not(feature = "local"))]
impl Serve {
    pub async fn run(self, _: &Terminal) -> Result<()> {
        Err(crate::backends::no_local_backend())
    }
}
