//! The `rllm-gateway` command. It reads its settings, serves until a signal comes, and drains.

mod flags;

use std::io::{BufWriter, ErrorKind, IsTerminal};
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{CommandFactory, Parser};
use rllm_common::completions::print_completions;
use rllm_common::net::raise_open_file_limit;
use rllm_gateway::{Gateway, GatewayConfig, internal};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::flags::{Export, ExportFormat, GatewayCommand};

fn main() -> ExitCode {
    let outcome = match GatewayCommand::parse() {
        GatewayCommand::Serve(flags) => flags.resolve().and_then(run),
        GatewayCommand::Export(flags) => export(flags),
        GatewayCommand::Completions { shell } => {
            print_completions(shell, GatewayCommand::command())
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(config: GatewayConfig) -> Result<()> {
    rllm_common::memory::keep_only_small_blocks();
    // Half of the cores serve connections. The rest are for the writer and the tokenizer.
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get() / 2);
    let mut builder = match threads {
        0 | 1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = builder
        .worker_threads(threads.clamp(1, 16))
        .enable_all()
        .build()?;
    runtime.block_on(serve(config))
}

async fn serve(config: GatewayConfig) -> Result<()> {
    start_logging(&config.log_level)?;
    raise_open_file_limit();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    // By default a write past the limit on file size kills the process. With a handler the write
    // only fails, as on a full disk.
    let _file_too_large = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;

    let gateway = Gateway::start(config).await?;
    // In one write, so that a script which waits for this line never reads half of it.
    let ready = format!("listening on {}\n", gateway.url());
    eprint!("{ready}");

    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    tracing::info!("finishing the calls in flight; press Ctrl-C to cut them off");
    tokio::select! {
        () = gateway.shutdown() => Ok(()),
        _ = interrupt.recv() => bail!("stopped before the calls in flight had ended"),
    }
}

/// Logs to stderr at `level`, which may also be one of Python's names for levels.
fn start_logging(level: &str) -> Result<()> {
    let level = match level.to_lowercase().as_str() {
        "critical" | "error" => Level::ERROR,
        "warning" | "warn" => Level::WARN,
        "info" => Level::INFO,
        "debug" | "trace" => Level::DEBUG,
        other => bail!("unknown log level `{other}`; use error, warning, info or debug"),
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal())
        // A log on a full disk must not take calls down with it.
        .log_internal_errors(false);
    // Libraries log nothing below a warning, since their debug lines can hold headers.
    let filter = Targets::new()
        .with_default(level.min(Level::WARN))
        .with_target("rllm_common", level)
        .with_target("rllm_gateway", level);
    tracing_subscriber::registry()
        .with(lines)
        .with(filter)
        .init();
    Ok(())
}

fn export(flags: Export) -> Result<()> {
    let out = BufWriter::new(std::io::stdout().lock());
    let exported = match flags.format {
        ExportFormat::Chat => export_chat(flags, out),
        ExportFormat::Traces => {
            anyhow::ensure!(
                flags.min_reward.is_none(),
                "--min-reward needs --format chat"
            );
            internal::export(&flags.db_path, flags.session, flags.since, flags.all, out)
        }
    };
    match exported {
        // The reader has seen enough, as with `| head`.
        Err(error) if is_broken_pipe(&error) => Ok(()),
        outcome => outcome,
    }
}

fn export_chat(flags: Export, mut out: impl std::io::Write) -> Result<()> {
    anyhow::ensure!(
        !flags.all,
        "a call that failed has no reply, so --format chat cannot take --all"
    );
    let selection = internal::ChatSelection {
        sessions: flags.session,
        since: flags.since,
        min_reward: flags.min_reward,
    };
    let mut write = |row| Ok(writeln!(out, "{}", serde_json::to_string(&row)?)?);
    let counts = internal::conversations(&flags.db_path, &selection, &mut write)?;
    out.flush()?;
    eprintln!("{counts}");
    Ok(())
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<std::io::Error>();
    error.is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}
