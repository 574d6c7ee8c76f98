//! The `rllm-train` command. It reads the flags, picks a backend, and runs.

mod flags;
mod signals;
mod terminal;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;
use rllm_trainer_core::{AgentTrainer, BackendProvider};

use self::flags::Cli;
use self::terminal::Terminal;

fn main() -> ExitCode {
    let cli = Cli::parse();
    let terminal = Terminal::start();
    rllm_gateway::internal::raise_open_file_limit();
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(train(cli, Arc::clone(&terminal)));
        // A download or a dataset that is still being read is not worth waiting for.
        runtime.shutdown_background();
        outcome
    });
    terminal.finish();
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {}", terminal::printable(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

async fn train(cli: Cli, terminal: Arc<Terminal>) -> Result<ExitCode> {
    let config = cli.settings.resolve()?;
    let provider = local_provider()?;
    let agent = config.agent.as_deref().context("no agent is set: give --agent, or `agent`")?;
    let mut trainer = AgentTrainer::new(config.clone(), rllm_flows::agent(agent).await?);
    if let Some(evaluator) = &config.evaluator {
        trainer = trainer.evaluator(rllm_flows::evaluator(evaluator).await?);
    }
    let summary = trainer.progress(terminal.clone()).stop_on(signals::stop_token()?).train(&*provider).await?;
    terminal.summarize(&summary, &config);
    Ok(if summary.interrupted { ExitCode::from(signals::INTERRUPTED) } else { ExitCode::SUCCESS })
}

#[cfg(feature = "local")]
fn local_provider() -> Result<Box<dyn BackendProvider>> {
    Ok(Box::new(rllm_backend_tch::LocalProvider::default()))
}

#[cfg(not(feature = "local"))]
fn local_provider() -> Result<Box<dyn BackendProvider>> {
    anyhow::bail!(
        "this build has no local backend; `make build` fetches libtorch and builds one with `--features local`"
    )
}
