//! The `rllm-train` command. It reads the flags, picks a backend, and runs.

mod backends;
#[cfg(feature = "local")]
mod bench;
mod demo;
mod exit;
mod flags;
#[cfg(feature = "local")]
mod gpu_report;
mod result_file;
mod run_defaults;
#[cfg(feature = "local")]
mod self_test;
mod serve;
mod signals;
mod terminal;
mod view;

use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use rllm_common::completions::print_completions;
use rllm_trainer_core::{AgentTrainer, Subject, Summary, TrainConfig};

use self::backends::Backends;
use self::flags::{Cli, CliCommand, Settings};
use self::result_file::Outcome;
use self::terminal::Terminal;

fn main() {
    let cli = Cli::parse();
    let terminal = Terminal::start();
    rllm_common::net::raise_open_file_limit();
    let outcome = run_in_runtime(cli, &terminal);
    terminal.finish();
    match outcome {
        Ok(status) => exit::now(status),
        Err(error) => {
            let message = terminal::printable(&format!("{error:#}"));
            // `eprintln!` would panic on a closed terminal.
            let _ = writeln!(std::io::stderr(), "error: {message}");
            exit::now(exit::FAILURE)
        }
    }
}

fn run_in_runtime(cli: Cli, terminal: &Arc<Terminal>) -> Result<u8> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(run(cli, terminal));
    // A download or a dataset that is still being read is not worth waiting for.
    runtime.shutdown_background();
    outcome
}

/// Runs the subcommand, or trains if there is none. Returns the exit status.
async fn run(cli: Cli, terminal: &Arc<Terminal>) -> Result<u8> {
    let Some(command) = cli.command else {
        return reporting(cli.settings, terminal, train).await;
    };
    match command {
        CliCommand::Demo(settings) => {
            reporting(settings.based_on(demo::unpack()?), terminal, train).await
        }
        CliCommand::Sft(settings) => reporting(settings.for_sft(), terminal, train).await,
        CliCommand::Check(settings) => reporting(*settings, terminal, check).await,
        CliCommand::Eval(settings) => reporting(*settings, terminal, evaluate).await,
        CliCommand::View(view) => {
            view.run(terminal).await?;
            Ok(exit::SUCCESS)
        }
        CliCommand::Export { model, output } => {
            rllm_trainer_core::export(&Backends, &model, &output).await?;
            terminal.print(&format!("The model is in {}", output.display()));
            Ok(exit::SUCCESS)
        }
        CliCommand::Serve(serve) => {
            serve.run(terminal).await?;
            Ok(exit::SUCCESS)
        }
        #[cfg(feature = "local")]
        CliCommand::Bench(bench) => bench.run(terminal).await,
        #[cfg(feature = "local")]
        CliCommand::SelfTest(self_test) => {
            self_test.run(terminal).await?;
            Ok(exit::SUCCESS)
        }
        #[cfg(feature = "local")]
        CliCommand::GpuReport(report) => report.run(terminal).await,
        CliCommand::Completions { shell } => {
            print_completions(shell, Cli::command())?;
            Ok(exit::SUCCESS)
        }
    }
}

/// Runs a command that takes a run's settings, and writes its result if those ask for it.
async fn reporting(
    settings: Settings,
    terminal: &Arc<Terminal>,
    command: impl AsyncFnOnce(Settings, &Arc<Terminal>) -> Result<Outcome>,
) -> Result<u8> {
    let path = settings.result.clone();
    result_file::write(path.as_deref(), command(settings, terminal).await)
}

async fn train(settings: Settings, terminal: &Arc<Terminal>) -> Result<Outcome> {
    let config = settings.resolve_for_training()?;
    let trainer = build_trainer(config.clone(), terminal).await?;
    let summary = trainer.train(&Backends).await?;
    terminal.summarize_training(&summary, &config);
    Ok(outcome_of(&summary))
}

async fn check(mut settings: Settings, terminal: &Arc<Terminal>) -> Result<Outcome> {
    let subject = take_subject(&mut settings)?;
    let trainer = build_trainer(settings.resolve()?, terminal).await?;
    let Some(report) = trainer.check(subject).await? else {
        return Ok(Outcome {
            status: exit::INTERRUPTED,
            result: serde_json::json!({"interrupted": true}),
        });
    };
    terminal.summarize_check(&report);
    Ok(Outcome {
        status: if report.can_learn() {
            exit::SUCCESS
        } else {
            exit::FAILURE
        },
        result: result_file::of_report(&report),
    })
}

async fn evaluate(mut settings: Settings, terminal: &Arc<Terminal>) -> Result<Outcome> {
    let subject = take_subject(&mut settings)?;
    let trainer = build_trainer(settings.resolve_for_eval()?, terminal).await?;
    let summary = trainer.evaluate(subject).await?;
    terminal.summarize_evaluation(&summary);
    Ok(outcome_of(&summary))
}

fn outcome_of(summary: &Summary) -> Outcome {
    Outcome {
        status: if summary.interrupted {
            exit::INTERRUPTED
        } else {
            exit::SUCCESS
        },
        result: result_file::of_summary(summary),
    }
}

/// Decides what answers the agent under `check` and `eval`: the --base-url endpoint, or a backend.
fn take_subject(settings: &mut Settings) -> Result<Subject<'static>> {
    let Some(base_url) = settings.take_endpoint()? else {
        return Ok(Subject::Backend(&Backends));
    };
    let api_key = std::env::var("OPENAI_API_KEY")
        .ok()
        .filter(|key| !key.is_empty());
    Ok(Subject::Endpoint { base_url, api_key })
}

async fn build_trainer(config: TrainConfig, terminal: &Arc<Terminal>) -> Result<AgentTrainer> {
    let trainer = rllm_flows::trainer(config).await?;
    let stop = signals::stop_token()?;
    Ok(trainer.progress(terminal.clone()).stop_on(stop))
}
