//! The environment variables that an agent gets.

use std::collections::BTreeMap;
use std::process::Command;

use rllm_sandbox::{Kind, Sandbox};
use rllm_trainer_core::AgentConfig;

/// Changes to the trainer's own variables. `None` removes one.
pub(crate) type Variables = BTreeMap<&'static str, Option<String>>;

/// An agent does not inherit the trainer's own keys, nor the variables that an SDK would prefer to
/// the ones that we set.
const WITHHELD: [&str; 16] = [
    "ANTHROPIC_API_URL",
    "ANTHROPIC_AUTH_TOKEN",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "RLLM_GATEWAY_ADMIN_KEY",
    "RLLM_GATEWAY_API_KEY",
    "RLLM_GATEWAY_WORKER_KEY",
    "RLLM_INFERENCE_API_KEY",
    "RLLM_JUDGE_API_KEY",
    "RLLM_PYTHON_SERVERS",
    "RLLM_TEACHER_API_KEY",
    "TINKER_API_KEY",
    "VLLM_API_KEY",
    "WANDB_API_KEY",
];

pub(crate) const WORKDIR: &str = "RLLM_WORKDIR";

pub(crate) fn withheld() -> Variables {
    WITHHELD.into_iter().map(|name| (name, None)).collect()
}

/// The same as [`for_agent`], for a command in the rollout's sandbox.
pub(crate) fn for_agent_in(
    sandbox: &Sandbox,
    config: &AgentConfig,
) -> BTreeMap<String, Option<String>> {
    let mut inside = config.clone();
    inside.base_url = sandbox.base_url().into();
    inside.workdir = None;
    in_sandbox(sandbox, for_agent(&inside))
}

/// An isolated sandbox has only the variables that were named for it, so none is removed there.
pub(crate) fn in_sandbox(
    sandbox: &Sandbox,
    mut variables: Variables,
) -> BTreeMap<String, Option<String>> {
    if sandbox.kind() != Kind::Folder {
        variables.retain(|_, value| value.is_some());
    }
    let named = variables.into_iter();
    named.map(|(name, value)| (name.into(), value)).collect()
}

/// Points the OpenAI and Anthropic SDKs at the rollout's session.
pub(crate) fn for_agent(config: &AgentConfig) -> Variables {
    let session_url = config
        .base_url
        .strip_suffix("/v1")
        .unwrap_or(&config.base_url);
    let mut variables = withheld();
    if let Some(workdir) = &config.workdir {
        variables.insert(WORKDIR, Some(workdir.to_string_lossy().into()));
    }
    let given = [
        ("OPENAI_BASE_URL", config.base_url.as_str()),
        ("OPENAI_API_BASE", &config.base_url),
        ("OPENAI_API_KEY", &config.api_key),
        ("ANTHROPIC_BASE_URL", session_url),
        ("ANTHROPIC_API_BASE", session_url),
        ("ANTHROPIC_API_KEY", &config.api_key),
        ("RLLM_MODEL", &config.model),
        ("RLLM_SESSION_UID", &config.session_uid),
    ];
    variables.extend(given.map(|(name, value)| (name, Some(value.into()))));

    // A proxy could not reach a gateway on this machine's loopback.
    let exempt = std::env::var("no_proxy")
        .or_else(|_| std::env::var("NO_PROXY"))
        .unwrap_or_default();
    if exempt != "*" {
        let exempt = format!("127.0.0.1,{exempt}");
        for name in ["no_proxy", "NO_PROXY"] {
            variables.insert(name, Some(exempt.trim_end_matches(',').into()));
        }
    }
    variables
}

/// The variables under which a function is imported. A client that is made then belongs to no
/// rollout. It must not reach a real provider, and its error should say what is wrong.
pub(crate) fn before_any_rollout() -> Variables {
    let mut config = AgentConfig::default();
    config.base_url = "make-the-client-inside-the-agent://session/v1".into();
    config.api_key = "no-rollout".into();
    for_agent(&config)
}

pub(crate) fn apply(variables: &Variables, command: &mut Command) {
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}
