//! The settings of the Python package rLLM: ours of the same meaning, or why there is none.

use anyhow::{Result, bail};
use serde_json::Value;

/// Their key, without any leading `rllm.`, and ours.
const RENAMED: [(&str, &str); 34] = [
    ("model_name", "model.name"),
    ("tinker_base_url", "remote.base_url"),
    ("data.seed", "training.seed"),
    ("data.train_files", "data.train"),
    ("data.val_files", "data.val"),
    ("rollout.n", "algorithm.group_size"),
    ("rollout.n_val", "sampling.val_samples"),
    ("rollout.train.temperature", "sampling.temperature"),
    ("rollout.train.top_p", "sampling.top_p"),
    ("rollout.train.max_tokens", "data.max_response_length"),
    ("rollout.val.temperature", "sampling.val_temperature"),
    ("rollout.val.top_p", "sampling.val_top_p"),
    ("trainer.total_epochs", "training.total_epochs"),
    ("trainer.project_name", "project"),
    ("trainer.experiment_name", "experiment"),
    ("trainer.val_before_train", "training.val_before_train"),
    ("training.group_size", "algorithm.group_size"),
    ("training.learning_rate", "training.lr"),
    ("training.beta1", "training.adam_beta1"),
    ("training.beta2", "training.adam_beta2"),
    ("training.eps", "training.adam_eps"),
    ("training.num_minibatches", "algorithm.minibatches"),
    ("training.default_local_dir", "output"),
    ("validation.group_size", "sampling.val_samples"),
    ("algorithm.adv_estimator", "algorithm.name"),
    ("algorithm.lr_schedule", "training.lr_schedule"),
    (
        "algorithm.rollout_correction.tis_mode",
        "algorithm.tis_mode",
    ),
    ("algorithm.rollout_correction.tis_cap", "algorithm.tis_cap"),
    (
        "rejection_sample.filter_uniform_groups",
        "algorithm.filter_uniform_groups",
    ),
    (
        "rejection_sample.min_trajs_per_group",
        "algorithm.min_group_size",
    ),
    ("workflow.workflow_args.timeout", "workflow.timeout_s"),
    (
        "rollout_engine.reasoning_effort",
        "sampling.chat_template_kwargs.reasoning_effort",
    ),
    (
        "gateway.cumulative_token_mode",
        "sampling.token_continuation",
    ),
    ("accumulate_reasoning", "sampling.keep_thinking"),
];

/// Keys for which -1 means none, with our key.
const COUNTS: [(&str, &str); 3] = [
    ("trainer.test_freq", "training.val_freq"),
    ("trainer.save_freq", "training.save_freq"),
    ("algorithm.warmup_steps", "training.warmup_steps"),
];

/// These cannot change what a run computes.
const WITHOUT_EFFECT: [&str; 5] = [
    "data.val_batch_size",
    "episode_logging.log_episodes",
    "fuse_forward_backward_and_optim_step",
    "workflow.use_workflow",
    "workflow.warm_queue_size",
];

/// Keys, or sections, for which we have nothing alike. Each is accepted if it is false or null.
const MISSING: [(&str, &str); 20] = [
    (
        "agent.",
        "the agent is the flow that you give, which has its own settings",
    ),
    ("env.", "an environment runs inside the flow"),
    ("workflow.name", "workflow classes do not move; give a flow"),
    (
        "workflow.workflow_args.",
        "workflow classes do not move; give a flow",
    ),
    (
        "workflow.raise_on_error",
        "`workflow.max_failed_fraction` says when failures stop a run",
    ),
    ("trainer.val_only", "use `rllm-train eval`, or `evaluate()`"),
    (
        "rollout.val.max_tokens",
        "`data.max_response_length` holds for validation too",
    ),
    (
        "training.max_length",
        "the context is the model's; see `data.max_prompt_length`",
    ),
    (
        "training.resume_",
        "give --resume, or `train(resume=True)`, with the run's folder",
    ),
    (
        "algorithm.warmup_steps_ratio",
        "give a number of steps as `training.warmup_steps`",
    ),
    (
        "training.warmup_steps_ratio",
        "give a number of steps as `training.warmup_steps`",
    ),
    (
        "model.train_",
        "an adapter covers attention and the MLP, and not the output layer",
    ),
    (
        "stepwise_advantage.",
        "`algorithm.credit: step` gives each turn its own advantage",
    ),
    (
        "compact_filtering.",
        "list the endings to leave out in `algorithm.drop_terminations`",
    ),
    (
        "mask_truncated_samples",
        "put max_response_length_exceeded in `algorithm.drop_terminations`",
    ),
    (
        "rejection_sample.",
        "`algorithm.filter_uniform_groups` replaces groups with equal rewards",
    ),
    (
        "async_training.",
        "`algorithm.max_staleness` lets rollouts run during updates",
    ),
    (
        "remote_runtime.",
        "agents that run elsewhere use a standalone gateway; see docs/standalone.md",
    ),
    (
        "gateway.",
        "the run has a gateway of its own, unless `gateway` is the URL of another",
    ),
    (
        "actor_rollout_ref.",
        "verl is reached through its Tinker server, which has these settings itself",
    ),
];

/// Translates one of rLLM's settings into ours. It gives `None` for a key that is not theirs.
pub(super) fn translate(key: &str, value: &Value) -> Result<Option<Vec<(&'static str, Value)>>> {
    let plain = key.strip_prefix("rllm.").unwrap_or(key);
    let find = |table: &[(&str, &'static str)]| {
        table
            .iter()
            .find(|(theirs, _)| *theirs == plain)
            .map(|(_, ours)| *ours)
    };
    let is_none = value.as_i64() == Some(-1);
    if let Some(ours) = find(&RENAMED) {
        return Ok(Some(vec![(ours, value.clone())]));
    }
    if let Some(ours) = find(&COUNTS) {
        return Ok(Some(vec![(
            ours,
            if is_none { 0.into() } else { value.clone() },
        )]));
    }

    let settings = match plain {
        _ if WITHOUT_EFFECT.contains(&plain) => Vec::new(),
        "backend" | "rllm/backend" => backend(value)?,
        "trainer.total_batches" if is_none => vec![("training.total_steps", Value::Null)],
        "trainer.total_batches" => vec![("training.total_steps", value.clone())],
        "trainer.logger" => vec![("logger", value.clone())],
        "algorithm.loss_fn" if !value.is_null() => vec![("algorithm.loss", value.clone())],
        "algorithm.loss_fn" => Vec::new(),
        "algorithm.use_precomputed_advantage" if *value == true => {
            vec![("algorithm.credit", "precomputed".into())]
        }
        "disable_thinking" | "rollout_engine.disable_thinking" if *value == true => {
            vec![(
                "sampling.chat_template_kwargs.enable_thinking",
                false.into(),
            )]
        }
        "algorithm.use_precomputed_advantage"
        | "disable_thinking"
        | "rollout_engine.disable_thinking" => Vec::new(),
        _ => return refuse_if_missing(key, plain, value),
    };
    Ok(Some(settings))
}

fn backend(value: &Value) -> Result<Vec<(&'static str, Value)>> {
    match value.as_str() {
        Some("tinker" | "verl") => Ok(vec![
            ("backend", "remote".into()),
            ("remote.server", value.clone()),
        ]),
        Some("fireworks") => {
            bail!("there is no backend for Fireworks; the others are local, tinker and verl")
        }
        _ => Ok(vec![("backend", value.clone())]),
    }
}

fn refuse_if_missing(
    key: &str,
    plain: &str,
    value: &Value,
) -> Result<Option<Vec<(&'static str, Value)>>> {
    let Some((_, truth)) = MISSING.iter().find(|(start, _)| plain.starts_with(start)) else {
        return Ok(None);
    };
    let is_off = value.is_null() || *value == false || value.as_f64() == Some(0.0);
    // For the layers that an adapter covers, false is not the value that we have.
    let is_ours = match plain {
        "model.train_attn" | "model.train_mlp" => *value == true,
        _ => is_off,
    };
    if !is_ours {
        bail!("rLLM's `{key}` has no counterpart here: {truth}");
    }
    Ok(Some(Vec::new()))
}
