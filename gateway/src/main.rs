//! The `rllm-gateway` command.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// An OpenAI-compatible gateway that records token ids and logprobs.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Write traces as JSON lines, oldest first
    Export {
        /// The trace database
        #[arg(long, default_value = "traces.db")]
        db_path: PathBuf,
    },
}

fn main() -> ExitCode {
    let Command::Export { db_path } = Command::parse();
    match rllm_gateway::internal::export(&db_path, Vec::new(), None, false, std::io::stdout().lock()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
