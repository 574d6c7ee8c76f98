//! Tells the fields that cannot change a reply from those that would, and that no sampler takes.

use serde_json::{Value, json};

use crate::error::ApiError;
use crate::wire::fields::Fields;

/// Labels, and billing, routing and storage hints.
const WITHOUT_EFFECT: [&str; 23] = [
    "cache_control",
    "cache_prompt",
    "cache_salt",
    "extra_headers",
    "id_slot",
    "keep_alive",
    "metadata",
    "model",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "provider",
    "request_id",
    "rid",
    "safety_identifier",
    "service_tier",
    "session_id",
    "store",
    "timeout",
    "user",
    "verbosity",
];

/// Refuses the first field that is left and could change the reply.
pub(super) fn refuse_the_rest(fields: Fields) -> Result<(), ApiError> {
    for (name, value) in &fields.0 {
        if !is_neutral(name, value) {
            return Err(ApiError::unsupported(format!(
                "`{name}` is not supported by this model's sampler"
            )));
        }
    }
    Ok(())
}

/// The defaults are those of OpenAI, vLLM, SGLang and llama.cpp.
fn is_neutral(name: &str, value: &Value) -> bool {
    let is_empty = [Value::Null, json!([]), json!({})].contains(value);
    is_empty
        || match name {
            "frequency_penalty" | "presence_penalty" | "min_p" | "min_tokens" | "top_logprobs"
            | "mirostat" | "dry_multiplier" | "xtc_probability" => value.as_f64() == Some(0.0),
            "repetition_penalty" | "repeat_penalty" | "length_penalty" | "typical_p"
            | "best_of" => value.as_f64() == Some(1.0),
            "echo"
            | "ignore_eos"
            | "include_stop_str_in_output"
            | "no_stop_trim"
            | "return_hidden_states"
            | "return_tokens_as_token_ids"
            | "use_beam_search" => *value == false,
            "include_reasoning"
            | "separate_reasoning"
            | "skip_special_tokens"
            | "spaces_between_special_tokens"
            | "stream_reasoning" => *value == true,
            "function_call" => value == "none" || value == "auto",
            "modalities" => *value == json!(["text"]),
            "suffix" => value == "",
            _ => WITHOUT_EFFECT.contains(&name),
        }
}
