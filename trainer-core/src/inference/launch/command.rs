//! The command line and the variables that a vLLM server is started with.

use std::env;

use anyhow::{Context, Result, bail};
use tokio::process::Command;

use super::devices::Placement;
use crate::config::{Precision, TrainConfig};

/// The only values that `--max-lora-rank` takes.
const RANK_LIMITS: [usize; 9] = [1, 8, 16, 32, 64, 128, 256, 320, 512];
/// The flags that `inference.args` may not hold, each with the reason.
const RESERVED_FLAGS: [(&str, &str); 5] = [
    ("--host", "the server listens on loopback"),
    ("--port", "the run picks a free one"),
    ("--api-key", "the run makes one of its own"),
    ("--data-parallel-size", ONE_REPLICA),
    ("-dp", ONE_REPLICA),
];
const ONE_REPLICA: &str =
    "only one of those replicas would load an adapter; set `inference.replicas`";

pub(super) struct VllmCommand {
    pub program: String,
    pub port: u16,
    /// vLLM asks for it on its `/v1` routes, which load adapters, but not on all others.
    pub api_key: String,
    args: Vec<String>,
    variables: Vec<(&'static str, String)>,
}

impl VllmCommand {
    pub fn new(
        config: &TrainConfig,
        placement: &Placement,
        port: u16,
        api_key: String,
    ) -> Result<Self> {
        let inference = &config.inference;
        refuse_reserved_flags(&inference.args)?;
        let (program, leading) = inference
            .program
            .split_first()
            .context("`inference.program` is empty")?;
        let mut command = Self {
            program: program.clone(),
            port,
            api_key,
            args: leading.to_vec(),
            variables: Vec::new(),
        };
        command
            .args
            .extend(["serve".into(), config.model.name.clone()]);
        command.keep_private();
        // The model's own sampling defaults could cap a reply's length.
        command.option("--generation-config", "vllm");
        // By default its logprobs are from before temperature.
        command.option("--logprobs-mode", "processed_logprobs");
        // Training finds each token's mask again with llguidance, so that must make them here too.
        command.option("--structured-outputs-config.backend", "guidance");
        // The model's context, or as much of it as the cache has room for.
        command.option("--max-model-len", "auto");
        command.accept_weights(config)?;
        if placement.gpus.is_empty() {
            command.run_on_cpu(config);
        } else {
            command.run_on_gpus(placement);
        }
        command.args.extend(inference.args.iter().cloned());
        Ok(command)
    }

    pub fn build(&self) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(&self.args)
            .envs(self.variables.iter().cloned());
        // Our launcher may have put our libtorch there, and vLLM has another.
        if let Some(folders) = env::var_os("LD_LIBRARY_PATH") {
            let others = env::split_paths(&folders).filter(|folder| {
                !folder.ends_with("torch/lib") && !folder.ends_with("nvidia/cu13/lib")
            });
            command.env(
                "LD_LIBRARY_PATH",
                env::join_paths(others).unwrap_or_default(),
            );
        }
        command
    }

    fn flag(&mut self, name: &str) {
        self.args.push(name.into());
    }

    fn option(&mut self, name: &str, value: impl ToString) {
        self.args.extend([name.into(), value.to_string()]);
    }

    fn variable(&mut self, name: &'static str, value: impl ToString) {
        self.variables.push((name, value.to_string()));
    }

    fn variable_unless_set(&mut self, name: &'static str, value: &str) {
        if env::var_os(name).is_none() {
            self.variable(name, value);
        }
    }

    fn keep_private(&mut self) {
        self.option("--host", "127.0.0.1");
        self.option("--port", self.port);
        self.flag("--disable-uvicorn-access-log");
        self.variable("VLLM_API_KEY", self.api_key.clone());
        self.variable("VLLM_HOST_IP", "127.0.0.1");
        self.variable("GLOO_SOCKET_IFNAME", "lo");
        self.variable("NCCL_SOCKET_IFNAME", "lo");
        self.variable("VLLM_NO_USAGE_STATS", 1);
        self.variable("DO_NOT_TRACK", 1);
    }

    fn accept_weights(&mut self, config: &TrainConfig) -> Result<()> {
        let Some(rank) = config.model.lora_rank else {
            self.variable("VLLM_SERVER_DEV_MODE", 1);
            return Ok(());
        };
        let Some(limit) = RANK_LIMITS.into_iter().find(|limit| *limit >= rank) else {
            bail!("vLLM takes adapters up to rank 512, and `model.lora_rank` is {rank}");
        };
        self.flag("--enable-lora");
        self.option("--max-lora-rank", limit);
        // Replies under the last adapter run on beside those under the newest.
        self.option("--max-loras", 2);
        self.variable("VLLM_ALLOW_RUNTIME_LORA_UPDATING", 1);
        Ok(())
    }

    fn run_on_cpu(&mut self, config: &TrainConfig) {
        let dtype = match config.local.dtype {
            Some(Precision::Bf16) => "bfloat16",
            _ => "float32",
        };
        self.option("--dtype", dtype);
        self.flag("--enforce-eager");
        // On a CPU, a seeded request whose prompt is prefilled in chunks kills the server.
        self.flag("--no-enable-chunked-prefill");
        // Only whole blocks of a prompt are cached, and on a CPU they would be 128 tokens long.
        self.option("--block-size", 32);
        // It would take most of the memory, and pin itself to cores that the trainer needs too.
        self.variable_unless_set("VLLM_CPU_KVCACHE_SPACE", "4");
        self.variable_unless_set("VLLM_CPU_OMP_THREADS_BIND", "nobind");
    }

    fn run_on_gpus(&mut self, placement: &Placement) {
        self.option("--dtype", "bfloat16");
        self.option("--tensor-parallel-size", placement.gpus.len());
        if let Some(fraction) = placement.memory_fraction {
            self.option("--gpu-memory-utilization", fraction);
        }
        let ours = env::var("CUDA_VISIBLE_DEVICES").ok();
        self.variable(
            "CUDA_VISIBLE_DEVICES",
            visible_devices(&placement.gpus, ours.as_deref()),
        );
    }
}

/// Our GPU 0 is the first in our own `CUDA_VISIBLE_DEVICES`, which a scheduler may have set.
fn visible_devices(gpus: &[usize], ours: Option<&str>) -> String {
    let ours: Vec<&str> = ours
        .map(|list| list.split(',').collect())
        .unwrap_or_default();
    let name = |index: &usize| match ours.get(*index) {
        Some(name) => name.trim().to_owned(),
        None => index.to_string(),
    };
    gpus.iter().map(name).collect::<Vec<_>>().join(",")
}

fn refuse_reserved_flags(args: &[String]) -> Result<()> {
    for arg in args {
        let name = arg.split('=').next().unwrap_or_default().replace('_', "-");
        if let Some((flag, reason)) = RESERVED_FLAGS.iter().find(|(flag, _)| *flag == name) {
            bail!("`inference.args` may not hold {flag}: {reason}");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_on_the_trainers_gpu_gets_its_share_and_a_rank_limit_that_vllm_takes() {
        let config = TrainConfig::builder()
            .set("model.lora_rank", 20)
            .build()
            .unwrap();
        let placement = Placement {
            gpus: vec![0, 1],
            memory_fraction: Some(0.4),
        };
        let line = VllmCommand::new(&config, &placement, 1, String::new())
            .unwrap()
            .args
            .join(" ");
        for expected in [
            "--gpu-memory-utilization 0.4",
            "--tensor-parallel-size 2",
            "--max-lora-rank 32",
        ] {
            assert!(line.contains(expected), "{line}");
        }
    }

    #[test]
    fn gpus_are_counted_among_those_that_the_trainer_was_given() {
        assert_eq!(visible_devices(&[1, 2], None), "1,2");
        assert_eq!(visible_devices(&[1, 2], Some("4, 6,GPU-ab")), "6,GPU-ab");
    }
}
