//! Turns `response_format` and a forced `tool_choice` into a grammar, in llguidance's Lark syntax.
//!
//! The grammar allows one of several alternatives: a call of each tool that may be used, and an
//! answer that fits the response format.

use serde_json::{Value, json};

use super::Policy;
use super::request::{Input, Request, ToolChoice};
use crate::chat::{CALL_CLOSE, CALL_OPEN, ToolFormat};
use crate::error::ApiError;

/// Builds the grammar that a reply must follow, or returns `None` if it may be anything.
pub(super) fn for_request(
    request: &Request,
    policy: &Policy,
    opens_thinking: bool,
) -> Result<Option<String>, ApiError> {
    let Input::Chat(conversation) = &request.input else {
        return Ok(None);
    };
    let must_call = matches!(
        request.tool_choice,
        ToolChoice::Required | ToolChoice::Named(_)
    );
    if !must_call && request.schema.is_none() {
        return Ok(None);
    }
    if !policy.sampler.takes_grammars() {
        let field = if must_call {
            "a `tool_choice` that forces a call"
        } else {
            "`response_format`"
        };
        return Err(ApiError::unsupported(format!(
            "{field} cannot be enforced by this model's sampler"
        )));
    }

    let mut alternatives = Vec::new();
    for tool in &conversation.tools {
        let function = &tool["function"];
        if may_call(&request.tool_choice, function) {
            alternatives.push(Alternative::call(function, policy.tokenizer.tool_format()));
        }
    }
    if !must_call && let Some(schema) = &request.schema {
        alternatives.push(Alternative::answer(schema));
    }
    let ends: Vec<String> = policy
        .tokenizer
        .stop_tokens
        .iter()
        .map(u32::to_string)
        .collect();
    Ok(Some(lark_grammar(
        &alternatives,
        opens_thinking,
        &ends.join(","),
    )))
}

fn may_call(choice: &ToolChoice, function: &Value) -> bool {
    match choice {
        ToolChoice::None => false,
        ToolChoice::Named(name) => function["name"] == *name,
        ToolChoice::Auto | ToolChoice::Required => true,
    }
}

/// One form that a reply may take: JSON that fits a schema, with fixed text around it.
struct Alternative<'a> {
    /// A Lark string literal for the text before the JSON. It is empty if there is no such text.
    prefix: String,
    schema: &'a Value,
    /// A Lark string literal for the text after the JSON. It is empty if there is no such text.
    suffix: String,
}

impl<'a> Alternative<'a> {
    fn call(function: &'a Value, format: ToolFormat) -> Self {
        let name = &function["name"];
        let schema = &function["parameters"];
        match format {
            ToolFormat::Bare => Self {
                prefix: literal(&format!(r#"{{"name": {name}, "parameters": "#)),
                schema,
                suffix: literal("}"),
            },
            ToolFormat::Tagged | ToolFormat::Prompted => Self {
                prefix: literal(&format!("{CALL_OPEN}\n{{\"name\": {name}, \"arguments\": ")),
                schema,
                suffix: literal(&format!("}}\n{CALL_CLOSE}")),
            },
        }
    }

    fn answer(schema: &'a Value) -> Self {
        Self {
            prefix: String::new(),
            schema,
            suffix: String::new(),
        }
    }
}

/// Quotes `text` for Lark, whose strings are written like JSON's.
fn literal(text: &str) -> String {
    json!(text).to_string()
}

fn lark_grammar(alternatives: &[Alternative], opens_thinking: bool, ends: &str) -> String {
    let mut branches = Vec::new();
    let mut json_rules = String::new();
    for (index, alternative) in alternatives.iter().enumerate() {
        let Alternative {
            prefix,
            schema,
            suffix,
        } = alternative;
        branches.push(format!("{prefix} json{index} {suffix}"));
        json_rules += &format!("json{index}: %json {}\n", strict_schema(schema));
    }

    let thinking = if opens_thinking {
        r#"thinking "\n\n""#
    } else {
        ""
    };
    let mut grammar = format!("start: {thinking} ({}) <[{ends}]>\n", branches.join(" | "));
    grammar += "thinking[lazy]: /(?s:.*)<\\/think>/\n";
    grammar += &json_rules;
    grammar
}

/// Narrows a schema so that a model cannot fill its whole reply with things that nobody wants.
fn strict_schema(schema: &Value) -> Value {
    let mut schema = if schema.is_object() {
        schema.clone()
    } else {
        json!({"type": "object"})
    };
    // A schema allows keys that it does not list, and a model can make them up for ever.
    if schema["properties"].is_object() && schema["additionalProperties"].is_null() {
        schema["additionalProperties"] = false.into();
    }
    // It can also write white space for ever.
    schema["x-guidance"] =
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    schema
}
