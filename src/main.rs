//! The `rllm-train` command. It reads the flags, picks a backend, and runs.

mod backends;
mod flags;
mod serve;
mod signals;
mod terminal;

use std::sync::Arc;

use anyhow::Result;
use clap::Parser;
use rllm_trainer_core::{AgentTrainer, Subject, TrainConfig};

use self::backends::Backends;
use self::flags::{Cli, Command};
use self::terminal::Terminal;

fn main() {
    let cli = Cli::parse();
    let terminal = Terminal::start();
    rllm_gateway::internal::raise_open_file_limit();
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(cli, Arc::clone(&terminal)));
        // A download or a dataset that is still being read is not worth waiting for.
        runtime.shutdown_background();
        outcome
    });
    terminal.finish();
    exit(outcome.unwrap_or_else(|error| {
        eprintln!("error: {}", terminal::printable(&format!("{error:#}")));
        1
    }))
}

/// Returns the exit status.
async fn run(cli: Cli, terminal: Arc<Terminal>) -> Result<u8> {
    let summary = match cli.command {
        None => {
            let config = cli.settings.resolve()?;
            let summary = trainer(&config, &terminal).await?.train(&Backends).await?;
            terminal.summarize(&summary, &config);
            summary
        }
        Some(Command::Eval(settings)) => {
            let (config, base_url) = settings.resolve_for_eval()?;
            let subject = match base_url {
                Some(base_url) => Subject::Endpoint {
                    base_url,
                    api_key: std::env::var("OPENAI_API_KEY").ok().filter(|key| !key.is_empty()),
                },
                None => Subject::Backend(&Backends),
            };
            let summary = trainer(&config, &terminal).await?.evaluate(subject).await?;
            terminal.summarize_evaluation(&summary);
            summary
        }
        Some(Command::Export { model, output }) => {
            rllm_trainer_core::export(&Backends, &model, &output).await?;
            terminal.print(&format!("The model is in {}", output.display()));
            return Ok(0);
        }
        Some(Command::Serve(serve)) => return serve.run(&terminal).await.map(|()| 0),
    };
    Ok(if summary.interrupted { signals::INTERRUPTED } else { 0 })
}

async fn trainer(config: &TrainConfig, terminal: &Arc<Terminal>) -> Result<AgentTrainer> {
    let mut trainer = match &config.agent {
        Some(agent) => AgentTrainer::new(config.clone(), rllm_flows::agent(agent).await?),
        None => AgentTrainer::for_outside_agents(config.clone()),
    };
    if let Some(evaluator) = &config.evaluator {
        trainer = trainer.evaluator(rllm_flows::evaluator(evaluator).await?);
    }
    Ok(trainer.progress(terminal.clone()).stop_on(signals::stop_token()?))
}

fn exit(status: u8) -> ! {
    #[cfg(feature = "local")]
    rllm_backend_tch::exit_at_once(status);
    #[cfg(not(feature = "local"))]
    std::process::exit(status.into());
}
