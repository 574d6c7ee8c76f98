//! `rllm-train bench`: the real gateway and loop, on random weights and random tasks.

mod report;
mod workload;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use rllm_backend_tch::internal::{
    UpdateSize, f32_matrix_rate, random_model_words, update_operations, write_random_model,
};
use rllm_trainer_core::config::BackendKind;
use rllm_trainer_core::{AgentTrainer, BackendProvider, TrainConfig};
use serde_json::json;

use self::report::StepMetrics;
use self::workload::Workload;
use crate::backends::Backends;
use crate::terminal::Terminal;
use crate::{exit, signals};

const TRL_PEER: &str = include_str!("../benches/trl_peer.py");

#[derive(Args)]
pub(crate) struct Bench {
    /// tiny, smollm2-135m, qwen3.5-0.8b, qwen2.5-1.5b or qwen3-8b
    #[arg(long, default_value = "qwen2.5-1.5b")]
    shape: String,
    /// Tasks in a step
    #[arg(long, default_value_t = 32)]
    batch_size: u16,
    /// Rollouts for each task
    #[arg(long, default_value_t = 8)]
    group_size: u16,
    /// Tokens that the agent adds at each turn
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(2..))]
    prompt_tokens: u16,
    /// Tokens in each reply
    #[arg(long, default_value_t = 256)]
    max_tokens: u16,
    /// Calls in an episode
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    turns: u16,
    /// The first step warms up, and the figures are the medians of the others
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(2..))]
    max_steps: u16,
    /// Also run the same workload on TRL, with this Python
    #[arg(long, value_name = "PYTHON")]
    trl: Option<PathBuf>,
    /// Sample from this vLLM or SGLang server, which serves what --write-model wrote; `vllm` starts
    /// one
    #[arg(long, value_name = "URL|vllm")]
    inference: Vec<String>,
    /// Only write the shape's random model into this new folder, for a server to serve
    #[arg(long, value_name = "DIR")]
    write_model: Option<PathBuf>,
    /// Take the model that --write-model wrote for this shape
    #[arg(long, value_name = "DIR", conflicts_with = "write_model")]
    model: Option<PathBuf>,
    /// Any setting, such as model.lora_rank=null or
    /// local.fast_paths=[kernels,graphs,flash_attention]
    #[arg(value_name = "KEY=VALUE")]
    overrides: Vec<String>,
}

impl Bench {
    pub async fn run(self, terminal: &Arc<Terminal>) -> Result<u8> {
        if let Some(folder) = &self.write_model {
            std::fs::create_dir(folder)
                .with_context(|| format!("cannot make {}", folder.display()))?;
            write_random_model(&self.shape, folder)?;
            terminal.print(&format!("The model is in {}", folder.display()));
            return Ok(exit::SUCCESS);
        }

        let stop = signals::stop_token()?;
        let scratch = tempfile::tempdir()?;
        let folder = scratch.path();
        let config = self.config(folder)?;
        ensure!(
            config.backend == BackendKind::Local,
            "bench measures the local backend"
        );

        if self.model.is_none() {
            write_random_model(&self.shape, folder)?;
        }
        let workload = Arc::new(Workload {
            vocabulary_size: random_model_words(&self.shape)? as u64,
            http: reqwest::Client::builder().no_proxy().build()?,
            prompt_tokens: self.prompt_tokens,
            turns: self.turns,
        });
        let task_count = u32::from(self.batch_size) * u32::from(self.max_steps);
        std::fs::write(folder.join("tasks.jsonl"), workload.tasks(task_count))?;

        // TRL goes first, since libtorch never gives the GPU's memory back while this process
        // lasts.
        let trl = match &self.trl {
            Some(python) => Some(self.run_trl(python, folder, &config).await?),
            None => None,
        };

        let is_on_cpu = Backends.gpus(&config)?.training.is_none();
        let rate_before = is_on_cpu.then(f32_matrix_rate).transpose()?;
        let operations = update_operations(&self.shape, &self.update_size(&config))?;
        let trainer = AgentTrainer::new(config, workload.clone())
            .evaluator(workload)
            .progress(terminal.clone())
            .stop_on(stop);
        if trainer.train(&Backends).await?.interrupted {
            return Ok(exit::INTERRUPTED);
        }
        terminal.finish();

        let ours = StepMetrics::read(&folder.join("run"))?;
        terminal.print(&report::describe(&ours));
        if let Some(rate_before) = rate_before {
            let rate = f32_matrix_rate()?.max(rate_before);
            terminal.print(&report::compare_with_matrix_rate(&ours, operations, rate));
        }
        if let Some(trl) = trl {
            terminal.print(&report::compare_with_trl(&ours, &trl));
        }
        Ok(exit::SUCCESS)
    }

    fn config(&self, folder: &Path) -> Result<TrainConfig> {
        let mut builder = TrainConfig::builder()
            .set("model.name", self.model.as_deref().unwrap_or(folder))
            .set("output", folder.join("run"))
            .set("data.train", folder.join("tasks.jsonl"))
            .set("data.train_batch_size", self.batch_size)
            .set("data.max_response_length", self.max_tokens)
            .set("algorithm.group_size", self.group_size)
            .set("training.total_steps", self.max_steps)
            .set("inference.servers", &self.inference)
            .set("workflow.timeout_s", 86_400);
        for assignment in &self.overrides {
            builder = builder.assignment(assignment);
        }
        builder.build()
    }

    fn update_size(&self, config: &TrainConfig) -> UpdateSize {
        let turns = usize::from(self.turns);
        let prompt = usize::from(self.prompt_tokens);
        let reply = usize::from(self.max_tokens);
        UpdateSize {
            groups: self.batch_size.into(),
            group_size: self.group_size.into(),
            shared_tokens: prompt,
            // Each reply but the last gets its turn's end, and the very last token is not read.
            tokens: turns * (prompt + reply + 1) - 2,
            targets: turns * reply,
            lora_rank: config.model.lora_rank,
        }
    }

    async fn run_trl(
        &self,
        python: &Path,
        folder: &Path,
        config: &TrainConfig,
    ) -> Result<StepMetrics> {
        let settings = json!({
            "model": config.model.name,
            "turns": self.turns,
            "prompt_tokens": self.prompt_tokens,
            "vocabulary_size": random_model_words(&self.shape)?,
            "tasks": folder.join("tasks.jsonl"),
            "output": folder.join("trl"),
            "steps": self.max_steps,
            "batch_size": self.batch_size,
            "group_size": self.group_size,
            "max_tokens": self.max_tokens,
            "seed": 0,
            "lora_rank": config.model.lora_rank,
            "lr": config.training.lr,
            "cpu": config.local.device == "cpu",
        });
        let mut command = tokio::process::Command::new(python);
        command
            .args(["-c", TRL_PEER, &settings.to_string()])
            .stdout(std::process::Stdio::null());
        let status = command
            .status()
            .await
            .with_context(|| format!("cannot run {}", python.display()))?;
        ensure!(
            status.success(),
            "TRL failed; that Python needs trl and peft"
        );
        StepMetrics::read(&folder.join("trl"))
    }
}
