//! Refuses settings that are out of range or that could not work together.

use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};

use super::{
    BackendKind, Credit, Estimator, Objective, OnAgentError, SandboxConfig, SandboxKind, Schedule,
    TeacherConfig, TisMode, TrainConfig,
};

/// The upper bound of a setting that has no natural one.
const MOST: f64 = 1e9;
/// The lower bound of a setting that must be above 0.
const TINY: f64 = 1e-30;
const MAX_ROLLOUTS_PER_STEP: usize = 1 << 20;

/// A setting that holds a number, or may be unset.
trait Numeric {
    fn number(self) -> Option<f64>;
}

impl Numeric for f64 {
    fn number(self) -> Option<f64> {
        Some(self)
    }
}

impl Numeric for usize {
    fn number(self) -> Option<f64> {
        Some(self as f64)
    }
}

impl<T: Numeric> Numeric for Option<T> {
    fn number(self) -> Option<f64> {
        self?.number()
    }
}

/// Refuses a value that is set and is outside `range`.
fn check_range(key: &str, value: Option<f64>, range: RangeInclusive<f64>) -> Result<()> {
    let Some(value) = value else {
        return Ok(());
    };
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    if least == TINY {
        bail!("`{key}` is {value}, but must be above 0 and at most {most}");
    }
    bail!("`{key}` is {value}, but must be at least {least} and at most {most}")
}

/// Calls [`check_range()`] on a field, with the field's path as its key.
macro_rules! check_range {
    ($config:ident.$section:ident.$field:ident, $range:expr) => {
        check_range(
            concat!(stringify!($section), ".", stringify!($field)),
            $config.$section.$field.number(),
            $range,
        )
    };
}

impl TrainConfig {
    /// Checks what must hold for every command.
    pub(crate) fn validate(&self) -> Result<()> {
        self.validate_ranges()?;

        let algorithm = &self.algorithm;
        let rollouts_per_step = self.data.train_batch_size * algorithm.group_size;
        let steps_in_flight = 1 + algorithm.max_staleness;
        ensure!(
            rollouts_per_step * steps_in_flight <= MAX_ROLLOUTS_PER_STEP,
            "`data.train_batch_size` times `algorithm.group_size` must be at most {}",
            MAX_ROLLOUTS_PER_STEP / steps_in_flight
        );
        ensure!(
            algorithm.max_staleness == 0 || algorithm.tis_mode != Some(TisMode::Off),
            "`algorithm.max_staleness` needs the correction that `algorithm.tis_mode: none` turns \
             off"
        );
        let workflow = &self.workflow;
        ensure!(
            workflow.error_reward.is_none() || workflow.on_agent_error == OnAgentError::Score,
            "`workflow.error_reward` is never given with `workflow.on_agent_error: retry`"
        );
        self.validate_sandbox()?;
        self.validate_inference()
    }

    /// Refuses the `sandbox` settings that its kind could not honour.
    fn validate_sandbox(&self) -> Result<()> {
        let sandbox = &self.sandbox;
        let Some(kind) = sandbox.kind else {
            ensure!(
                *sandbox == SandboxConfig::default(),
                "the `sandbox` settings do nothing without --sandbox"
            );
            return Ok(());
        };
        let needs_container = [
            ("image", sandbox.image.is_some()),
            ("dockerfile", sandbox.dockerfile.is_some()),
            ("workdir", sandbox.workdir.is_some()),
            ("engine_args", !sandbox.engine_args.is_empty()),
        ];
        for (key, is_set) in needs_container {
            ensure!(
                !is_set || matches!(kind, SandboxKind::Podman | SandboxKind::Docker),
                "`sandbox.{key}` needs --sandbox podman or docker"
            );
        }
        ensure!(
            sandbox.read_only.is_empty() || kind != SandboxKind::Folder,
            "`sandbox.read_only` needs isolation, which --sandbox folder does not give"
        );
        ensure!(
            sandbox.image.is_none() || sandbox.dockerfile.is_none(),
            "give either `sandbox.image` or `sandbox.dockerfile`"
        );
        ensure!(
            sandbox
                .workdir
                .as_ref()
                .is_none_or(|path| path.starts_with('/')),
            "`sandbox.workdir` must be an absolute path"
        );
        Ok(())
    }

    fn validate_ranges(&self) -> Result<()> {
        check_range!(self.model.lora_rank, 1.0..=4096.0)?;
        check_range!(self.model.lora_alpha, TINY..=MOST)?;

        check_range!(self.data.train_batch_size, 1.0..=65536.0)?;
        check_range!(self.data.max_prompt_length, 1.0..=MOST)?;
        check_range!(self.data.max_response_length, 1.0..=MOST)?;

        check_range!(self.sampling.temperature, 0.0..=100.0)?;
        check_range!(self.sampling.top_p, TINY..=1.0)?;
        check_range!(self.sampling.val_temperature, 0.0..=100.0)?;
        check_range!(self.sampling.val_top_p, TINY..=1.0)?;
        check_range!(self.sampling.val_samples, 1.0..=4096.0)?;

        check_range!(self.training.total_epochs, 1.0..=1e6)?;
        check_range!(self.training.total_steps, 1.0..=MOST)?;
        check_range!(self.training.lr, 0.0..=1e3)?;
        check_range!(self.training.adam_beta1, 0.0..=0.999_999)?;
        check_range!(self.training.adam_beta2, 0.0..=0.999_999)?;
        check_range!(self.training.adam_eps, TINY..=1.0)?;
        check_range!(self.training.weight_decay, 0.0..=1.0)?;
        check_range!(self.training.max_grad_norm, TINY..=MOST)?;
        check_range!(self.training.save_interval_s, TINY..=MOST)?;
        check_range!(self.training.disk_timeout_s, 0.0..=MOST)?;
        check_range!(self.training.keep_checkpoints, 1.0..=MOST)?;

        check_range!(self.algorithm.group_size, 1.0..=4096.0)?;
        check_range!(self.algorithm.min_group_size, 1.0..=MOST)?;
        check_range!(self.algorithm.eps_clip, 0.0..=1.0)?;
        check_range!(self.algorithm.eps_clip_high, 0.0..=MOST)?;
        check_range!(self.algorithm.kl_beta, 0.0..=MOST)?;
        check_range!(self.algorithm.length_penalty, 0.0..=MOST)?;
        check_range!(self.teacher.coef, TINY..=MOST)?;
        check_range!(self.algorithm.tis_cap, 1.0..=MOST)?;
        let batch_size = self.data.train_batch_size as f64;
        check_range!(self.algorithm.minibatches, 1.0..=batch_size)?;
        check_range!(self.algorithm.max_refills, 0.0..=1000.0)?;
        check_range!(self.algorithm.max_staleness, 0.0..=64.0)?;
        check_range!(self.algorithm.max_logprob_gap, TINY..=MOST)?;

        check_range!(self.sandbox.max_memory_mib, 1.0..=MOST)?;
        check_range!(self.sandbox.max_processes, 1.0..=1e6)?;
        check_range!(self.sandbox.max_disk_mib, 1.0..=MOST)?;
        check_range!(self.shell.max_turns, 1.0..=MOST)?;
        check_range!(self.shell.timeout_s, 0.001..=MOST)?;
        check_range!(self.shell.max_output_bytes, 1.0..=1e6)?;

        check_range!(self.workflow.test_timeout_s, 0.001..=MOST)?;
        check_range!(self.workflow.n_parallel_tasks, 1.0..=65536.0)?;
        check_range!(self.workflow.retry_limit, 1.0..=1000.0)?;
        check_range!(self.workflow.timeout_s, 0.001..=MOST)?;
        check_range!(self.workflow.gateway_timeout_s, 0.0..=MOST)?;
        check_range!(self.workflow.timeout_reward, -MOST..=MOST)?;
        check_range!(self.workflow.max_calls, 1.0..=1e6)?;
        check_range!(self.workflow.error_reward, -MOST..=MOST)?;
        check_range!(self.workflow.max_failed_fraction, 0.0..=1.0)?;

        check_range!(self.local.micro_batch_tokens, 1.0..=MOST)?;
        check_range!(self.inference.timeout_s, 0.001..=1e6)?;
        check_range!(self.inference.replicas, 1.0..=1024.0)?;
        check_range!(self.inference.shared_gpu_fraction, TINY..=1.0)?;
        check_range!(self.remote.context_length, 2.0..=MOST)?;
        check_range!(self.remote.retry_s, 0.0..=MOST)?;
        check_range!(self.local.kv_cache_gb, TINY..=4096.0)?;
        check_range!(self.local.max_sequences, 1.0..=65536.0)?;
        Ok(())
    }

    fn validate_inference(&self) -> Result<()> {
        let inference = &self.inference;
        ensure!(
            !inference.is_used() || self.backend == BackendKind::Local,
            "--inference needs --backend local: a remote backend samples on its own server"
        );
        ensure!(
            !inference.starts_vllm() || inference.servers.len() == 1,
            "`--inference vllm` stands alone; for several servers, set `inference.replicas`"
        );
        ensure!(
            !inference.program.is_empty(),
            "`inference.program` is empty"
        );
        ensure!(
            inference.server_weights_dir.is_none() || inference.weights_dir.is_some(),
            "`inference.server_weights_dir` needs `inference.weights_dir`, the same folder's path \
             here"
        );
        Ok(())
    }

    /// Checks what only matters when the trainer runs no agent.
    pub(crate) fn validate_for_outside_agents(&self) -> Result<()> {
        let Self {
            data,
            training,
            workflow,
            ..
        } = self;
        ensure!(
            self.gateway.is_some(),
            "no agent is set: give --agent, or --gateway for agents that run elsewhere"
        );
        let needing_an_agent = [
            ("data.val", data.val.is_some()),
            ("training.total_epochs", training.total_epochs != 1),
            ("workflow.timeout_reward", workflow.timeout_reward.is_some()),
            ("workflow.error_reward", workflow.error_reward.is_some()),
            ("workflow.trust_agent_rewards", workflow.trust_agent_rewards),
        ];
        for (key, is_set) in needing_an_agent {
            ensure!(
                !is_set,
                "`{key}` needs an agent that the trainer runs: give --agent, or unset it"
            );
        }
        ensure!(
            training.total_steps.is_some() || training.lr_schedule == Schedule::Constant,
            "`training.lr_schedule` needs the run's length: give --max-steps"
        );
        Ok(())
    }

    /// Checks what only matters when weights are updated.
    pub(crate) fn validate_for_training(&self) -> Result<()> {
        self.validate()?;
        let Self {
            model,
            data,
            sampling,
            training,
            ..
        } = self;
        ensure!(
            !model.name.is_empty(),
            "no model is set: give --model, or `model.name`"
        );
        ensure!(
            sampling.temperature >= 0.01,
            "`sampling.temperature` must be at least 0.01 for training: greedy rollouts are all \
             alike. Validation has `sampling.val_temperature`"
        );
        ensure!(
            sampling.top_p == 1.0,
            "`sampling.top_p` must be 1 for training: cutting off the tail would bias the \
             gradient. Validation has `sampling.val_top_p`"
        );
        ensure!(
            data.val.is_some() || !training.val_before_train,
            "`training.val_before_train` needs validation tasks: give --val-dataset, or `data.val`"
        );
        match self.objective {
            Objective::Rl => self.validate_advantages(),
            Objective::Sft => self.validate_for_sft(),
        }
    }

    /// A file may hold a later RL run's settings too, but these would promise what `sft` cannot do.
    fn validate_for_sft(&self) -> Result<()> {
        let unusable = [
            ("teacher", self.teacher.model.is_some()),
            ("gateway", self.gateway.is_some()),
            ("inference", self.inference.is_used()),
        ];
        for (flag, is_set) in unusable {
            ensure!(!is_set, "sft samples nothing, so it cannot use --{flag}");
        }
        ensure!(
            self.data.min_reward.is_none_or(f64::is_finite),
            "`data.min_reward` must be a number"
        );
        Ok(())
    }

    /// Whether validation samples from the same distribution as training.
    pub(crate) fn validates_as_it_trains(&self) -> bool {
        let sampling = &self.sampling;
        sampling
            .val_temperature
            .is_none_or(|it| it == sampling.temperature)
            && sampling.val_top_p.is_none_or(|it| it == sampling.top_p)
    }

    /// Whether the run has a teacher, and nothing that gives rewards.
    pub(crate) fn only_distills(&self) -> bool {
        self.teacher.model.is_some() && !self.has_rewards
    }

    fn validate_advantages(&self) -> Result<()> {
        let algorithm = &self.algorithm;
        ensure!(
            self.data.min_reward.is_none(),
            "--min-reward is only for `rllm-train sft`"
        );
        ensure!(
            self.teacher.model.is_some() || self.teacher == TeacherConfig::default(),
            "`teacher.coef` does nothing without --teacher"
        );
        ensure!(
            !self.only_distills() || !algorithm.filter_uniform_groups,
            "without an evaluator, `algorithm.filter_uniform_groups` would drop every group"
        );
        match algorithm.length_penalty_start {
            None => ensure!(
                algorithm.length_penalty == 1.0,
                "`algorithm.length_penalty` needs `algorithm.length_penalty_start`"
            ),
            Some(start) => ensure!(
                start < self.data.max_response_length && algorithm.credit == Credit::Trajectory,
                "`algorithm.length_penalty_start` must be below `data.max_response_length`, and \
                 needs `algorithm.credit: trajectory`"
            ),
        }
        let mut estimators = algorithm.estimators.values().chain([&algorithm.name]);
        let needs_groups = estimators
            .any(|estimator| !matches!(estimator, Estimator::Reinforce | Estimator::Prpo));
        ensure!(
            algorithm.group_size > 1
                || !needs_groups
                || algorithm.credit == Credit::Precomputed
                || self.only_distills(),
            "this estimator compares the rollouts of a task, so `algorithm.group_size` must be at \
             least 2"
        );
        ensure!(
            algorithm.group_size > 1 || !algorithm.filter_uniform_groups,
            "`algorithm.filter_uniform_groups` would drop every group of one"
        );
        let relies_on_rewards = algorithm.filter_uniform_groups
            || self.workflow.timeout_reward.is_some()
            || self.workflow.error_reward.is_some();
        ensure!(
            algorithm.credit != Credit::Precomputed || !relies_on_rewards,
            "`algorithm.filter_uniform_groups`, `workflow.timeout_reward` and \
             `workflow.error_reward` work on rewards, which `precomputed` credit does not use"
        );
        Ok(())
    }
}
