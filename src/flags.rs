//! The command line, and the setting that each flag stands for.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::{Arg, Args, Parser, Subcommand};
use rllm_trainer_core::TrainConfig;
use rllm_trainer_core::config::{BackendKind, ConfigBuilder, Objective};

use crate::run_defaults;
use crate::serve::Serve;
use crate::view::View;

/// Trains an agent with reinforcement learning. The agent only has to read OPENAI_BASE_URL.
#[derive(Parser)]
#[command(
    version,
    arg_required_else_help = true,
    args_override_self = true,
    args_conflicts_with_subcommands = true
)]
pub(crate) struct Cli {
    #[command(flatten)]
    pub settings: Settings,
    #[command(subcommand)]
    pub command: Option<CliCommand>,
}

#[derive(Subcommand)]
pub(crate) enum CliCommand {
    /// Teach SmolLM2-135M to add, from files that are written into runs/quickstart; it takes a
    /// run's flags
    Demo(Box<Settings>),
    /// With a run's own arguments: roll out a few groups, change nothing, and say whether training
    /// could learn
    #[command(mut_args = adapt_to_check)]
    Check(Box<Settings>),
    /// Learn from finished conversations: a dataset with `messages`, a run's folder or a trace
    /// database
    #[command(mut_args = adapt_to_sft)]
    Sft(Box<Settings>),
    /// Show the curves, episodes and tokens of one run or several in the browser
    View(View),
    /// Score the agent on --val-dataset with a model, a checkpoint or a URL; --group-size is the
    /// samples a task
    #[command(mut_args = adapt_to_eval)]
    Eval(Box<Settings>),
    /// Write a checkpoint as a Hugging Face model, with its adapter merged in
    Export {
        /// A checkpoint, a run's folder for its last one, or a PEFT adapter
        #[arg(long, visible_alias = "checkpoint", value_name = "DIR")]
        model: PathBuf,
        /// A folder that is new or empty
        #[arg(long, value_name = "DIR")]
        output: PathBuf,
    },
    /// Serve a model to OpenAI, Anthropic and Tinker clients from this machine
    Serve(Serve),
    /// Time training steps on random weights of a known shape
    #[cfg(feature = "local")]
    Bench(crate::bench::Bench),
    /// Find out which fast paths are right and faster on this machine's GPU
    #[cfg(feature = "local")]
    SelfTest(crate::self_test::SelfTest),
    /// Test and time this machine's GPU for under ten minutes, and write the results to one file
    #[cfg(feature = "local")]
    GpuReport(crate::gpu_report::GpuReport),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

/// `check` takes a run's whole command line, but these flags do not change what it finds.
const UNUSED_BY_CHECK: [&str; 4] = ["lr", "val_freq", "save_freq", "min_reward"];

/// `eval` parses these flags only so that it can say why it refuses them.
const UNUSED_BY_EVAL: [&str; 12] = [
    "teacher",
    "min_reward",
    "train_dataset",
    "batch_size",
    "lr",
    "lora_rank",
    "epochs",
    "max_steps",
    "val_freq",
    "save_freq",
    "gateway",
    "resume",
];

/// `sft` samples nothing, and refuses these flags.
const UNUSED_BY_SFT: [&str; 10] = [
    "agent",
    "evaluator",
    "group_evaluator",
    "sandbox",
    "teacher",
    "group_size",
    "max_tokens",
    "temperature",
    "gateway",
    "inference",
];

fn adapt_to_sft(flag: Arg) -> Arg {
    match flag.get_id().as_str() {
        "train_dataset" => flag
            .help("The conversations: a dataset, a run's folder or a trace database [data.train]"),
        "val_dataset" => flag.help("Conversations whose loss is only measured [data.val]"),
        "batch_size" => flag.help("Conversations in a step [data.train_batch_size]"),
        name if UNUSED_BY_SFT.contains(&name) => flag.hide(true),
        _ => flag,
    }
}

fn adapt_to_check(flag: Arg) -> Arg {
    let is_unused = UNUSED_BY_CHECK.contains(&flag.get_id().as_str());
    flag.hide(is_unused)
}

fn adapt_to_eval(flag: Arg) -> Arg {
    match flag.get_id().as_str() {
        "group_size" => flag.help("Rollouts for each task [sampling.val_samples]"),
        "temperature" => flag.help("The sampling temperature [sampling.val_temperature]"),
        name if UNUSED_BY_EVAL.contains(&name) => flag.hide(true),
        _ => flag,
    }
}

/// Declares flags that each set one key. Their values are checked where the settings are.
macro_rules! settings {
    ($($flag:ident $value:literal => $key:literal: $help:literal,)*) => {
        #[derive(Args)]
        pub(crate) struct Settings {
            /// A YAML file of settings; later files win
            #[arg(long, value_name = "FILE")]
            config: Vec<PathBuf>,
            $(
                #[arg(
                    long,
                    value_name = $value,
                    allow_negative_numbers = true,
                    help = concat!($help, " [", $key, "]")
                )]
                $flag: Option<String>,
            )*
            /// Sample from this vLLM or SGLang server, and repeat it for more; `vllm` starts one
            /// [inference.servers]
            #[arg(long, value_name = "URL|vllm")]
            inference: Vec<String>,
            /// Go on from the last checkpoint in --output, with the settings saved there
            #[arg(long)]
            resume: bool,
            /// Also write how the command ended, or its error, to this file as JSON
            #[arg(long, value_name = "FILE")]
            pub result: Option<PathBuf>,
            /// Any setting, such as algorithm.kl_beta=0.01; these win over flags
            #[arg(value_name = "KEY=VALUE")]
            overrides: Vec<String>,
        }

        impl Settings {
            /// Returns the name of each flag that was given.
            fn names(&self) -> Vec<&'static str> {
                let mut given = Vec::new();
                $(
                    if self.$flag.is_some() {
                        given.push(stringify!($flag));
                    }
                )*
                given
            }

            /// Returns the key and the value of each flag that was given.
            fn flags(&self) -> Vec<(&'static str, &String)> {
                let mut given = Vec::new();
                $(
                    if let Some(value) = &self.$flag {
                        given.push(($key, value));
                    }
                )*
                given
            }
        }
    };
}

settings! {
    backend "KIND" => "backend": "Where to train: local or remote",
    model "NAME|DIR" => "model.name": "A model, a run, a checkpoint or a PEFT adapter",
    agent "AGENT" => "agent":
        "FILE.py:NAME, MODULE:NAME, a command line, a URL, or a built-in: chat, shell, math-tool, \
         solver-judge",
    evaluator "EVALUATOR" => "evaluator":
        "A function, a command line, a URL, exit-code:COMMAND, or a built-in: math, exact, \
         contains, choice",
    group_evaluator "EVALUATOR" => "group_evaluator":
        "Scores a task's rollouts together: a function, a command line, a URL, or judge",
    teacher "MODEL|URL" => "teacher.model": "Distil this model, or the one at this vLLM server",
    min_reward "REWARD" => "data.min_reward": "For sft: only conversations with at least this reward",
    sandbox "KIND" => "sandbox.kind":
        "A place of its own for each rollout: folder, bubblewrap, podman or docker",
    train_dataset "SOURCE" => "data.train":
        "The training tasks: a file, a folder, a quoted glob, hf://datasets/OWNER/NAME or \
         reasoning-gym:NAME; commas separate several",
    val_dataset "SOURCE" => "data.val": "The validation tasks, in the same forms",
    group_size "N" => "algorithm.group_size": "Rollouts for each task",
    batch_size "N" => "data.train_batch_size": "Tasks in a step",
    lr "RATE" => "training.lr": "The learning rate",
    lora_rank "N|null" => "model.lora_rank": "The adapter's rank; null trains all weights",
    epochs "N" => "training.total_epochs": "Passes over the training tasks",
    max_steps "N" => "training.total_steps": "Steps to train for, in place of epochs",
    max_tokens "N" => "data.max_response_length": "The longest reply to one call",
    temperature "T" => "sampling.temperature": "The sampling temperature",
    val_freq "N" => "training.val_freq": "Steps between validations",
    save_freq "N" => "training.save_freq": "Steps between checkpoints",
    project "NAME" => "project": "Groups runs",
    experiment "NAME" => "experiment": "Names this run",
    output "DIR" => "output": "The run's folder",
    gateway "URL" => "gateway":
        "A standalone gateway; without --agent, train on the sessions that get scored there",
    base_url "URL" => "remote.base_url":
        "The Tinker server; under eval and check, any OpenAI-compatible endpoint, with \
         OPENAI_API_KEY",
    device "DEVICE" => "local.device": "auto, cpu, cuda or cuda:N",
}

impl Settings {
    /// Builds a run's config. With `--resume`, the settings that the run saved lie under the rest.
    /// If the model is from an earlier run, so does the way in which that rendered its prompts.
    pub fn resolve(&self) -> Result<TrainConfig> {
        let given = self.apply_to(TrainConfig::builder())?;
        let mut saved = None;
        if given.resume {
            saved = given.saved_settings();
        }
        let rendering = match saved {
            Some(_) => None,
            None => run_defaults::for_rendering(&given.model.name)?,
        };
        let base_file = saved.as_deref().or(rendering.as_ref().map(|it| it.path()));
        let base = || match base_file {
            Some(file) => TrainConfig::builder().file(file),
            None => TrainConfig::builder(),
        };
        let config = self.apply_to(base())?;

        // The URL becomes a setting and is saved, so that a resume without the variable cannot take
        // the key to the hosted service.
        match std::env::var("TINKER_BASE_URL") {
            Ok(url) if config.backend == BackendKind::Remote && !url.is_empty() => {
                self.apply_to(base().set("remote.base_url", url))
            }
            _ => Ok(config),
        }
    }

    /// Builds an evaluation's config. A config file may be a training run's, but a flag that only
    /// training uses is an error.
    pub fn resolve_for_eval(mut self) -> Result<TrainConfig> {
        for (key, _) in self.flags() {
            if key.starts_with("training.")
                || key.contains(".train")
                || ["model.lora_rank", "teacher.model", "data.min_reward"].contains(&key)
            {
                bail!(
                    "eval trains nothing, so the flag for `{key}` would have no effect; its tasks \
                     are --val-dataset"
                );
            }
        }

        // Two flags set other keys here. They go first, so that the user's overrides still win.
        let mut overrides = Vec::new();
        if let Some(samples) = self.group_size.take() {
            overrides.push(format!("sampling.val_samples={samples}"));
        }
        if let Some(temperature) = self.temperature.take() {
            overrides.push(format!("sampling.val_temperature={temperature}"));
        }
        overrides.append(&mut self.overrides);
        self.overrides = overrides;
        let given = self.apply_to(TrainConfig::builder())?;
        match run_defaults::for_eval(&given)? {
            Some(defaults) => self.apply_to(TrainConfig::builder().file(defaults.path())),
            None => Ok(given),
        }
    }

    /// Makes these the settings of a supervised run.
    pub fn for_sft(mut self) -> Self {
        self.overrides.push("objective=sft".into());
        self
    }

    /// Builds a training run's config. A file or a resumed run may make it a supervised one too.
    pub fn resolve_for_training(&self) -> Result<TrainConfig> {
        let config = self.resolve()?;
        let mut names = self.names().into_iter();
        if config.objective == Objective::Sft
            && let Some(name) = names.find(|name| UNUSED_BY_SFT.contains(name))
        {
            bail!(
                "this is a run of sft, which samples nothing, so --{} would have no effect",
                name.replace('_', "-")
            );
        }
        Ok(config)
    }

    /// Takes --base-url out, if it means an OpenAI-compatible endpoint and not a Tinker server.
    pub fn take_endpoint(&mut self) -> Result<Option<String>> {
        if self.resolve()?.backend == BackendKind::Remote {
            return Ok(None);
        }
        Ok(self.base_url.take())
    }

    /// Adds a config file that all the other files win over.
    pub fn based_on(mut self, file: PathBuf) -> Self {
        self.config.insert(0, file);
        self
    }

    /// Applies the files, then the flags, then the overrides.
    fn apply_to(&self, mut builder: ConfigBuilder) -> Result<TrainConfig> {
        for file in &self.config {
            builder = builder.file(file);
        }
        for (key, value) in self.flags() {
            builder = builder.set(key, value);
        }
        if !self.inference.is_empty() {
            builder = builder.set("inference.servers", &self.inference);
        }
        if self.resume {
            builder = builder.set("resume", true);
        }
        for assignment in &self.overrides {
            if !assignment.contains('=') && Path::new(assignment).is_file() {
                bail!(
                    "the file {assignment} follows no flag; to give several files as one dataset, \
                     put the glob in quotes or join them with commas"
                );
            }
            builder = builder.assignment(assignment);
        }
        builder.build()
    }
}
