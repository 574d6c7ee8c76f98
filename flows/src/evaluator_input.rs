//! The JSON `{task, episode}` that an outside evaluator reads.
//!
//! Each step repeats the conversation before it, so the whole text can take gigabytes. It is
//! written one step at a time, as the evaluator reads it.

use std::sync::Arc;

use rllm_gateway::internal::{open_list, write_json};
use rllm_trainer_core::internal::Prompts;
use rllm_trainer_core::{Episode, Task};
use serde_json::{Value, json};

/// It can be written any number of times, and is cheap to clone.
#[derive(Clone)]
pub(crate) struct EvaluatorInput {
    parts: Arc<Vec<Part>>,
    prompts: Arc<Prompts>,
}

struct Part {
    text: String,
    /// If the text leaves a step open, this is its id. Its prompt and its closing brace follow.
    open_step: Option<String>,
}

impl EvaluatorInput {
    /// Makes the input for an episode just as it is.
    pub fn new(task: &Task, episode: &Episode) -> Self {
        let part = Part {
            text: json!({"task": task, "episode": episode}).to_string(),
            open_step: None,
        };
        Self {
            parts: Arc::new(vec![part]),
            prompts: Arc::default(),
        }
    }

    /// Makes the input in which each step has its `input` and its `prompt_ids` from `prompts`.
    pub fn with_prompts(episode: &Episode, prompts: &Arc<Prompts>) -> Self {
        let mut fields = json!(episode);
        let trajectories = take_list(&mut fields, "trajectories");
        let mut parts = Vec::new();
        let mut text = format!(r#"{{"task":{},"episode":"#, fields["task"]);
        text += &open_list(&fields, "trajectories");
        for (index, mut trajectory) in trajectories.into_iter().enumerate() {
            let steps = take_list(&mut trajectory, "steps");
            if index > 0 {
                text.push(',');
            }
            text += &open_list(&trajectory, "steps");
            for (index, mut step) in steps.into_iter().enumerate() {
                take_list(&mut step, "input");
                if index > 0 {
                    text.push(',');
                }
                text += &step.to_string();
                text.pop();
                text.shrink_to_fit();
                parts.push(Part {
                    text: std::mem::take(&mut text),
                    open_step: step["id"].as_str().map(String::from),
                });
            }
            text += "]}";
        }
        text += "]}}";
        parts.push(Part {
            text,
            open_step: None,
        });
        Self {
            parts: Arc::new(parts),
            prompts: Arc::clone(prompts),
        }
    }

    /// Returns the text in chunks, each of which is written only when it is asked for.
    pub fn chunks(&self) -> impl Iterator<Item = Vec<u8>> + Send + use<> {
        let input = self.clone();
        (0..input.parts.len()).map(move |index| input.write(&input.parts[index]))
    }

    /// Counts the text's bytes.
    pub async fn length(&self) -> usize {
        let mut length = 0;
        for chunk in self.chunks() {
            length += chunk.len();
            // This thread may also be serving other rollouts' calls.
            tokio::task::yield_now().await;
        }
        length
    }

    fn write(&self, part: &Part) -> Vec<u8> {
        let mut chunk = part.text.clone().into_bytes();
        let Some(step) = &part.open_step else {
            return chunk;
        };
        chunk.extend_from_slice(br#","input":"#);
        write_json(&mut chunk, &self.prompts.messages(step));
        let prompt_ids = self.prompts.prompt_ids(step);
        if !prompt_ids.is_empty() {
            chunk.extend_from_slice(br#","prompt_ids":"#);
            write_json(&mut chunk, &prompt_ids);
        }
        chunk.push(b'}');
        // A slow evaluator leaves the chunk waiting.
        chunk.shrink_to_fit();
        chunk
    }
}

/// The JSON `{task, episodes}` that a group evaluator reads.
pub(crate) fn of_group(task: &Task, episodes: &[&Episode]) -> Value {
    json!({"task": task, "episodes": episodes})
}

/// Removes a member from an object, and returns its items.
fn take_list(object: &mut Value, key: &str) -> Vec<Value> {
    match object
        .as_object_mut()
        .and_then(|fields| fields.shift_remove(key))
    {
        Some(Value::Array(items)) => items,
        _ => Vec::new(),
    }
}
