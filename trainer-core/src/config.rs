//! A run's settings. `docs/configuration.md` describes each key.

mod choices;
mod interpolate;
mod layers;
mod rllm_keys;
mod sources;
mod validate;
mod words;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::choices::{
    Aggregation, BackendKind, Credit, Estimator, FastPath, Keep, Logger, LossKind, Objective,
    OnAgentError, Precision, SandboxKind, Schedule, ServerKind, TisMode,
};
pub use self::layers::ConfigBuilder;
use crate::episode::{REFERENCE_FIELDS, TerminationReason};

/// Declares a section, so that each key's type, meaning and default stand together.
macro_rules! section {
    (
        $(#[doc = $doc:literal])*
        $name:ident { $($(#[$meta:meta])* $key:ident: $kind:ty = $default:expr,)* }
    ) => {
        $(#[doc = $doc])*
        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$meta])* pub $key: $kind,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }
    };
}

section! {
    /// Everything about a run. Start from [`TrainConfig::builder`].
    TrainConfig {
        /// Where the command trains.
        backend: BackendKind = BackendKind::Local,
        /// Whether the trainer has an evaluator, or takes its agent's rewards.
        #[doc(hidden)]
        #[serde(skip)]
        has_rewards: bool = true,
        /// What the run learns from.
        objective: Objective = Objective::Rl,
        /// The trackers that get the run's metrics.
        #[serde(deserialize_with = "words::choices")]
        logger: Vec<Logger> = Vec::new(),
        /// The command's agent: a built-in's name, a Python function, a URL, or a command line.
        agent: Option<String> = None,
        /// The command's evaluator, in the same forms.
        evaluator: Option<String> = None,
        /// What scores all rollouts of a task together, in the same forms.
        group_evaluator: Option<String> = None,
        /// The URL of a standalone gateway. Unset, the run has one of its own.
        gateway: Option<String> = None,
        /// The name that related runs are kept under.
        project: String = "rllm".into(),
        /// Names this run. Unset, it is the time of its start, followed by a part of its id.
        experiment: Option<String> = None,
        /// The run's folder. Unset, it is `runs/PROJECT/EXPERIMENT`.
        output: Option<PathBuf> = None,
        /// Go on from the folder's last checkpoint.
        resume: bool = false,
        /// What is trained.
        model: ModelConfig = ModelConfig::default(),
        /// What the model is trained on.
        data: DataConfig = DataConfig::default(),
        /// How replies are sampled.
        sampling: SamplingConfig = SamplingConfig::default(),
        /// The optimizer and the run's length.
        training: TrainingConfig = TrainingConfig::default(),
        /// Advantages and the loss.
        algorithm: AlgorithmConfig = AlgorithmConfig::default(),
        /// How rollouts are run.
        workflow: WorkflowConfig = WorkflowConfig::default(),
        /// The model that the run distils.
        teacher: TeacherConfig = TeacherConfig::default(),
        /// The place that each rollout gets.
        sandbox: SandboxConfig = SandboxConfig::default(),
        /// The built-in agent that runs commands.
        shell: ShellConfig = ShellConfig::default(),
        /// How Python functions are run.
        python: PythonConfig = PythonConfig::default(),
        /// The built-in group evaluator.
        judge: JudgeConfig = JudgeConfig::default(),
        /// The local backend.
        local: LocalConfig = LocalConfig::default(),
        /// Servers that sample in the local backend's place.
        inference: InferenceConfig = InferenceConfig::default(),
        /// The remote backend.
        remote: RemoteConfig = RemoteConfig::default(),
        /// The secrets that were read from the environment, which are kept out of the saved
        /// settings.
        #[doc(hidden)]
        #[serde(skip)]
        secrets: interpolate::Secrets = interpolate::Secrets::default(),
        /// Whether `check` is trying these settings, and so must change nothing on a server.
        #[doc(hidden)]
        #[serde(skip)]
        is_rehearsal: bool = false,
    }
}

section! {
    /// The `model` section.
    ModelConfig {
        /// A hub name or a folder.
        name: String = String::new(),
        /// The rank of the LoRA adapter. `None` trains all weights.
        lora_rank: Option<usize> = Some(32),
        /// The adapter is scaled by this over its rank.
        lora_alpha: f64 = 32.0,
        /// The adapter or remote checkpoint that was given as `name`, which is now its base model.
        #[doc(hidden)]
        #[serde(skip)]
        start: Option<PathBuf> = None,
    }
}

section! {
    /// The `data` section.
    DataConfig {
        /// The training tasks: a file, a folder, a glob or an `hf://` address. Commas separate
        /// several.
        #[serde(deserialize_with = "sources::deserialize")]
        train: Option<String> = None,
        /// The validation tasks, in the same forms.
        #[serde(deserialize_with = "sources::deserialize")]
        val: Option<String> = None,
        /// The number of tasks in a step.
        train_batch_size: usize = 32,
        /// Whether each epoch has an order of its own.
        shuffle: bool = true,
        /// The most tokens in one prompt. `None` is the model's context.
        max_prompt_length: Option<usize> = None,
        /// The most tokens in one reply.
        max_response_length: usize = 1024,
        /// Fields that only the evaluator sees. Unless this is empty, the reference is hidden too.
        hidden_fields: Vec<String> = REFERENCE_FIELDS.map(String::from).into(),
        /// `sft` takes only the conversations that have at least this reward.
        min_reward: Option<f64> = None,
        /// Renames fields: our name, then the dataset's.
        fields: BTreeMap<String, String> = BTreeMap::new(),
    }
}

section! {
    /// The `sampling` section. It replaces what agents ask for.
    SamplingConfig {
        /// The temperature of training rollouts.
        temperature: f64 = 1.0,
        /// The share of the probability that is sampled from. It must be 1 for training.
        top_p: f64 = 1.0,
        /// The temperature of validation and evaluation. `None` is `temperature`.
        val_temperature: Option<f64> = None,
        /// The `top_p` of validation and evaluation. `None` is `top_p`.
        val_top_p: Option<f64> = None,
        /// Rollouts for each validation task.
        val_samples: usize = 1,
        /// Variables for the chat template, such as `enable_thinking`. If any is set, they replace
        /// the agent's.
        chat_template_kwargs: Map<String, Value> = Map::new(),
        /// A call that extends an earlier one starts with that call's exact ids.
        token_continuation: bool = true,
        /// Continue also where the template would drop earlier thinking.
        keep_thinking: bool = true,
    }
}

section! {
    /// The `training` section.
    TrainingConfig {
        /// Passes over the training tasks.
        total_epochs: usize = 1,
        /// The run's length in steps. If it is set, `total_epochs` has no effect.
        total_steps: Option<usize> = None,
        /// The highest learning rate.
        lr: f64 = 2e-5,
        /// How the rate falls after the warm-up.
        lr_schedule: Schedule = Schedule::Constant,
        /// Steps over which the rate rises to `lr`.
        warmup_steps: usize = 0,
        /// AdamW's first decay.
        adam_beta1: f64 = 0.9,
        /// AdamW's second decay.
        adam_beta2: f64 = 0.95,
        /// AdamW's epsilon.
        adam_eps: f64 = 1e-8,
        /// AdamW's weight decay.
        weight_decay: f64 = 0.0,
        /// A larger gradient is scaled down to this norm. `None` does not clip.
        max_grad_norm: Option<f64> = Some(1.0),
        /// Steps between validations. The last step always has one; 0 means no others.
        val_freq: usize = 5,
        /// Also validate before the first step.
        val_before_train: bool = false,
        /// Steps between checkpoints. The last step always has one; 0 means no others.
        save_freq: usize = 20,
        /// Also save once the latest checkpoint is this many seconds old.
        save_interval_s: Option<f64> = None,
        /// Seconds for which a full disk is waited out.
        disk_timeout_s: f64 = 600.0,
        /// How many of the latest checkpoints are kept. `None` keeps all.
        keep_checkpoints: Option<usize> = None,
        /// Decides the adapter's start, the order of tasks and what is sampled.
        seed: u64 = 0,
    }
}

section! {
    /// The `algorithm` section.
    AlgorithmConfig {
        /// The advantage estimator.
        name: Estimator = Estimator::Grpo,
        /// Other estimators, by trajectory name.
        estimators: BTreeMap<String, Estimator> = BTreeMap::new(),
        /// Rollouts for each task.
        group_size: usize = 8,
        /// Smaller groups are not trained on. `None` is 2, or 1 if `group_size` is.
        min_group_size: Option<usize> = None,
        /// Whether GRPO divides by the group's deviation.
        norm_adv_by_std_in_grpo: bool = true,
        /// What gets an advantage.
        credit: Credit = Credit::Trajectory,
        /// The per-token loss.
        loss: LossKind = LossKind::Ppo,
        /// Ratios are clipped below 1 minus this.
        eps_clip: f64 = 0.2,
        /// Ratios are clipped above 1 plus this. `None` is `eps_clip`.
        eps_clip_high: Option<f64> = None,
        /// How token losses add up.
        loss_agg_mode: Aggregation = Aggregation::TokenMean,
        /// The weight of the KL penalty to the base model.
        kl_beta: f64 = 0.0,
        /// Truncated importance sampling.
        tis_mode: Option<TisMode> = None,
        /// The largest weight that truncated importance sampling gives.
        tis_cap: f64 = 2.0,
        /// Optimizer steps that a batch is split into.
        minibatches: usize = 1,
        /// A reply that is longer than this lowers its trajectory's reward.
        length_penalty_start: Option<usize> = None,
        /// By how much it does so at `data.max_response_length`.
        length_penalty: f64 = 1.0,
        /// Episodes that ended in one of these ways are not trained on.
        drop_terminations: Vec<TerminationReason> = Vec::new(),
        /// Trajectories with one of these names are not trained on.
        untrained_names: Vec<String> = Vec::new(),
        /// Replace tasks whose rollouts all got the same reward.
        filter_uniform_groups: bool = false,
        /// The most rounds of replacing filtered tasks in one step.
        max_refills: usize = 4,
        /// How many updates old a trained rollout may be.
        max_staleness: usize = 0,
        /// The run stops if the sampler's logprobs differ from the trainer's by more than this on
        /// average. Each step of staleness allows twice this much more. `None` never stops it.
        max_logprob_gap: Option<f64> = Some(0.5),
    }
}

section! {
    /// The `workflow` section.
    WorkflowConfig {
        /// Rollouts that run at once.
        n_parallel_tasks: usize = 256,
        /// Attempts at a rollout, and at scoring it, in total.
        retry_limit: usize = 3,
        /// The deadline of one attempt, in seconds.
        timeout_s: f64 = 1800.0,
        /// If set, a rollout that passes its deadline gets this reward and is not retried.
        timeout_reward: Option<f64> = None,
        /// Seconds after which the command of an `exit-code:` evaluator is killed, and earns 0.
        test_timeout_s: f64 = 600.0,
        /// What becomes of a rollout whose agent fails after the model has replied.
        on_agent_error: OnAgentError = OnAgentError::Score,
        /// The reward of such a rollout. `None` is the lower of 0 and its group's lowest reward.
        error_reward: Option<f64> = None,
        /// The run stops when more than this share of a step's rollouts fail.
        max_failed_fraction: f64 = 0.75,
        /// Seconds for which a standalone gateway may be unreachable.
        gateway_timeout_s: f64 = 600.0,
        /// Take rewards and advantages from the episodes that the agent returns.
        trust_agent_rewards: bool = false,
        /// The most model calls in one rollout.
        max_calls: usize = 10_000,
        /// Give the evaluator no prompt ids, and only the last step's messages in each trajectory.
        compact_episodes: bool = false,
        /// MiB of an agent's and an evaluator's own data that a scored episode keeps for the log.
        max_logged_mib: usize = 4,
    }
}

section! {
    /// The `teacher` section.
    TeacherConfig {
        /// A model in any form that `model.name` takes, or the URL of a vLLM server.
        model: Option<String> = None,
        /// A token's advantage loses this times its logprob less the teacher's.
        coef: f64 = 1.0,
    }
}

section! {
    /// The `sandbox` section.
    SandboxConfig {
        /// What each rollout gets. With `None`, agents start in the working directory.
        kind: Option<SandboxKind> = None,
        /// A folder whose contents each rollout's folder starts with.
        template: Option<PathBuf> = None,
        /// A shell command that runs there before the agent.
        setup: Option<String> = None,
        /// A folder whose contents appear in the sandbox once the agent is gone.
        tests: Option<PathBuf> = None,
        /// The containers' image.
        image: Option<String> = None,
        /// A Dockerfile to build that image from.
        dockerfile: Option<PathBuf> = None,
        /// Where commands start in a container. `None` is a fresh folder.
        workdir: Option<String> = None,
        /// Further paths of this machine that the sandbox can read.
        #[serde(deserialize_with = "words::deserialize")]
        read_only: Vec<String> = Vec::new(),
        /// Variables that it gets, each as `NAME` or `NAME=VALUE`.
        #[serde(deserialize_with = "words::deserialize")]
        variables: Vec<String> = Vec::new(),
        /// Whether it reaches more than its session.
        network: bool = false,
        /// The most memory that its processes may take together.
        max_memory_mib: Option<usize> = None,
        /// The most processes and threads.
        max_processes: Option<usize> = None,
        /// The most that its files may take.
        max_disk_mib: Option<usize> = None,
        /// Which rollouts' folders are kept in the run's folder.
        keep: Keep = Keep::None,
        /// Further arguments for `podman run` or `docker run`.
        #[serde(deserialize_with = "words::deserialize")]
        engine_args: Vec<String> = Vec::new(),
    }
}

section! {
    /// The `shell` section.
    ShellConfig {
        /// The most model calls in a rollout.
        max_turns: usize = 30,
        /// Seconds after which a command is killed.
        timeout_s: f64 = 120.0,
        /// The model sees this much of the end of a command's output.
        max_output_bytes: usize = 8000,
    }
}

section! {
    /// The `python` section.
    PythonConfig {
        /// The command line of the Python that runs functions.
        #[serde(deserialize_with = "words::deserialize")]
        program: Vec<String> = vec!["python3".into()],
        /// Whether each call of the agent has a process to itself, and not only a thread.
        fork_agent: bool = true,
        /// The same for the evaluators.
        fork_evaluator: bool = true,
    }
}

section! {
    /// The `judge` section. The key is in `RLLM_JUDGE_API_KEY`.
    JudgeConfig {
        /// The model that judges.
        model: Option<String> = None,
        /// Its OpenAI-compatible endpoint. `None` is what OpenAI's own client would use.
        base_url: Option<String> = None,
        /// What makes one rollout better than another.
        rubric: Option<String> = None,
    }
}

section! {
    /// The `local` section.
    LocalConfig {
        /// `auto`, `cpu`, `cuda` or `cuda:N`.
        device: String = "auto".into(),
        /// What the model computes in. `None` is f32 on a CPU and bf16 on a GPU that has it.
        dtype: Option<Precision> = None,
        /// Tokens in one forward pass. `None` is 1024 on a CPU, and on a GPU up to 16384.
        micro_batch_tokens: Option<usize> = None,
        /// The size of the KV cache, in GiB. `None` is 4 on a CPU, and on a GPU half of what the
        /// model leaves free.
        kv_cache_gb: Option<f64> = None,
        /// Sequences that are sampled at once.
        max_sequences: usize = 256,
        /// CUDA fast paths to turn on.
        fast_paths: Vec<FastPath> = vec![FastPath::Auto],
    }
}

section! {
    /// The `inference` section. The servers' key, if they have one, is in `RLLM_INFERENCE_API_KEY`.
    InferenceConfig {
        /// The URLs of vLLM or SGLang servers, or `vllm` to start one. With none, the backend
        /// samples.
        #[serde(deserialize_with = "words::deserialize")]
        servers: Vec<String> = Vec::new(),
        /// Where weights are written for the servers. `None` is in the run's folder.
        weights_dir: Option<PathBuf> = None,
        /// The path of `weights_dir` as the servers see it. `None` is the same path.
        server_weights_dir: Option<String> = None,
        /// Seconds for which a server may be silent, and for which the run waits while all are out.
        timeout_s: f64 = 600.0,
        /// The command line that `serve` is added to, to start vLLM.
        #[serde(deserialize_with = "words::deserialize")]
        program: Vec<String> = vec!["vllm".into()],
        /// Further arguments for `vllm serve`, which win over ours.
        #[serde(deserialize_with = "words::deserialize")]
        args: Vec<String> = Vec::new(),
        /// The GPUs that the replicas divide among them. With none, each takes a free one.
        devices: Vec<usize> = Vec::new(),
        /// How many servers to start. `None` is one for each of `devices`, or else one.
        replicas: Option<usize> = None,
        /// The share of the trainer's GPU that a server on it takes.
        shared_gpu_fraction: f64 = 0.4,
    }
}

section! {
    /// The `remote` section. The key is in `TINKER_API_KEY`.
    RemoteConfig {
        /// Which server's rules hold.
        server: ServerKind = ServerKind::Tinker,
        /// The server's URL. `None` is `TINKER_BASE_URL`, and without that the hosted service.
        base_url: Option<String> = None,
        /// The server's name for the model. `None` is `model.name`.
        model: Option<String> = None,
        /// The most tokens in a prompt and its reply. `None` is what the server announces or, if
        /// that says nothing, what the model's `config.json` does.
        context_length: Option<usize> = None,
        /// The version of Tinker's SDK that is announced. `None` is `RLLM_TINKER_SDK_VERSION`, and
        /// without that the one whose requests are sent.
        sdk_version: Option<String> = None,
        /// Seconds for which a request that fails is tried again.
        retry_s: f64 = 300.0,
    }
}

impl RemoteConfig {
    /// This variable stands in for `sdk_version`, since `export` takes no settings.
    #[doc(hidden)]
    pub const SDK_VERSION_VARIABLE: &str = "RLLM_TINKER_SDK_VERSION";

    /// Returns the SDK version that the user has chosen, if any.
    #[doc(hidden)]
    pub fn given_sdk_version(&self) -> Option<String> {
        if self.sdk_version.is_some() {
            return self.sdk_version.clone();
        }
        let variable = std::env::var(Self::SDK_VERSION_VARIABLE).ok()?;
        Some(variable.trim().to_owned()).filter(|version| !version.is_empty())
    }
}

impl TrainConfig {
    /// Layers files and single values over the defaults.
    pub fn builder() -> ConfigBuilder {
        ConfigBuilder::default()
    }
}

impl AlgorithmConfig {
    pub(crate) fn smallest_group(&self) -> usize {
        self.min_group_size.unwrap_or(self.group_size.min(2))
    }
}

impl InferenceConfig {
    /// Whether outside servers sample.
    pub fn is_used(&self) -> bool {
        !self.servers.is_empty()
    }

    pub(crate) fn starts_vllm(&self) -> bool {
        self.servers.iter().any(|server| server == "vllm")
    }
}
