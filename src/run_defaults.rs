//! Takes from a run's saved settings what other commands need to treat its model as it did.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use rllm_trainer_core::TrainConfig;
use rllm_trainer_core::internal::settings_of_run;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

/// Returns the saved settings, if `model` is a run or one of its checkpoints.
fn saved_settings(model: &str) -> Result<Option<Value>> {
    let file = settings_of_run(Path::new(model));
    let saved = file
        .map(|file| rllm_common::settings::read_yaml(&file))
        .transpose()?;
    Ok(saved.map(Value::Object))
}

fn as_file(settings: &Value) -> Result<Option<NamedTempFile>> {
    let mut file = NamedTempFile::new()?;
    write!(file, "{settings}")?;
    Ok(Some(file))
}

/// Returns a settings file to lie under `given`, with the agent, evaluator or tasks that it lacks.
pub(crate) fn for_eval(given: &TrainConfig) -> Result<Option<NamedTempFile>> {
    let can_score = given.evaluator.is_some()
        || given.group_evaluator.is_some()
        || given.workflow.trust_agent_rewards;
    if given.agent.is_some() && can_score && given.data.val.is_some() {
        return for_rendering(&given.model.name);
    }
    let Some(mut saved) = saved_settings(&given.model.name)? else {
        return Ok(None);
    };

    let mut keys = vec!["sampling", "workflow", "sandbox", "python"];
    if given.agent.is_none() {
        keys.extend(["agent", "shell"]);
    }
    if !can_score {
        keys.extend(["evaluator", "group_evaluator", "judge"]);
    }
    let mut data_keys = vec!["max_prompt_length", "max_response_length", "hidden_fields"];
    // A supervised run's data are conversations, and no tasks.
    if saved["objective"] != "sft" {
        data_keys.extend(["val", "fields"]);
    }
    let mut defaults = pick(&mut saved, &keys);
    defaults["data"] = pick(&mut saved["data"], &data_keys);
    tracing::info!(
        "the agent, the evaluator, the tasks and the sampling are the run's own, where you give none"
    );
    as_file(&defaults)
}

/// Returns a settings file with how the run that `model` is from rendered its prompts.
pub(crate) fn for_rendering(model: &str) -> Result<Option<NamedTempFile>> {
    let Some(mut saved) = saved_settings(model)? else {
        return Ok(None);
    };
    let keys = [
        "chat_template_kwargs",
        "token_continuation",
        "keep_thinking",
    ];
    as_file(&json!({"sampling": pick(&mut saved["sampling"], &keys)}))
}

fn pick(section: &mut Value, keys: &[&str]) -> Value {
    let mut picked = json!({});
    for key in keys {
        if let Some(value) = section.get_mut(key) {
            picked[key] = value.take();
        }
    }
    picked
}
