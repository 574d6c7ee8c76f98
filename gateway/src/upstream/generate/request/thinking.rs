//! Turns a request's wishes about thinking into the variables that its model's template reads.

use serde_json::{Map, Value};

use crate::chat::ChatTokenizer;
use crate::error::ApiError;
use crate::wire::fields::Fields;

/// The names that templates have for the switch, and for the level.
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
const LEVELS: [&str; 3] = ["reasoning_effort", "thinking_effort", "reasoning_strength"];

/// Returns the template's variables. Those of `chat_template_kwargs` win. A wish that the template
/// cannot meet is added to `ignored`.
pub(super) fn take_variables(
    fields: &mut Fields,
    tokenizer: &ChatTokenizer,
    ignored: &mut Vec<String>,
) -> Result<Map<String, Value>, ApiError> {
    let mut variables: Map<_, _> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    let effort: Option<String> = fields.take("reasoning_effort")?;
    let switch: Option<bool> = fields.take("enable_thinking")?;
    let mut offer = |names: &[&str], value: Value| {
        let mut is_taken = false;
        for name in names {
            if tokenizer.takes_variable(name, &value) {
                variables.entry(*name).or_insert(value.clone());
                is_taken = true;
            }
        }
        is_taken
    };

    let is_off = effort.as_deref() == Some("none");
    let mut has_switch = false;
    if let Some(is_on) = switch.or(effort.is_some().then_some(!is_off)) {
        has_switch = offer(&SWITCHES, is_on.into());
        // A model that does not think meets the wish that it should not.
        if switch.is_some() && !has_switch && is_on != tokenizer.thinks() {
            ignored.push("enable_thinking".into());
        }
    }
    if let Some(effort) = effort {
        let is_met = is_off && (has_switch || !tokenizer.thinks());
        if !is_met && !offer(&LEVELS, effort.into()) {
            ignored.push("reasoning effort".into());
        }
    }
    Ok(variables)
}
