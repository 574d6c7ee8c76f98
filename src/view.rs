//! `rllm-train view`: serves runs' folders to the browser.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use rllm_gateway::internal::viewer::RunViewer;
use rllm_trainer_core::internal::runs_to_view;

use crate::terminal::Terminal;

#[derive(Args)]
pub(crate) struct View {
    /// A run's folder, or a folder of runs; give several to compare them
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// The address to listen on; beyond loopback it needs a key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 picks a free port
    #[arg(long, default_value_t = 9091)]
    port: u16,
    /// The key that the page asks for
    #[arg(
        long,
        env = "RLLM_GATEWAY_ADMIN_KEY",
        hide_env_values = true,
        value_name = "KEY"
    )]
    admin_key: Option<String>,
}

impl View {
    pub async fn run(self, terminal: &Terminal) -> Result<()> {
        let viewer = RunViewer {
            host: self.host,
            port: self.port,
            admin_key: self.admin_key.filter(|key| !key.is_empty()),
            runs: runs_to_view(&self.runs)?,
        };
        let subject = match viewer.runs.len() {
            1 => "The run is".into(),
            count => format!("The {count} runs are"),
        };
        let ready = |address| terminal.print(&format!("{subject} at http://{address}/ui"));
        viewer.serve(ready).await
    }
}
