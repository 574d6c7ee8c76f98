//! OpenAI's custom tools take free text. Open models know only functions, so such a tool is shown
//! to them as a function of one string.

use std::collections::HashSet;

use serde_json::{Value, json};

const INPUT: &str = "input";

/// The function that stands for a custom tool. A grammar for its input is shown, not enforced.
pub(crate) fn function(name: &str, tool: &Value) -> Value {
    let mut description = String::from("The tool's whole input, as plain text.");
    // Chat Completions nests the grammar one level deeper than Responses does.
    let format = &tool["format"];
    let grammar = format.get("grammar").unwrap_or(format);
    if let Some(definition) = grammar["definition"].as_str() {
        let syntax = grammar["syntax"].as_str().unwrap_or("lark");
        description += &format!(" It must match this {syntax} grammar:\n{definition}");
    }
    let parameters = json!({
        "type": "object",
        "properties": {INPUT: {"type": "string", "description": description}},
        "required": [INPUT],
    });
    let description = tool["description"].as_str().unwrap_or_default();
    json!({
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    })
}

pub(crate) fn arguments(input: &Value) -> Value {
    json!({INPUT: input})
}

/// The input in a call's arguments. If it is not there, the tool gets all of them, to refuse.
pub(crate) fn input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[INPUT].as_str().unwrap_or(arguments).to_owned()
}

/// Puts a function in place of each custom tool, and returns their names.
pub(crate) fn replace_all(tools: &mut [Value]) -> HashSet<String> {
    let mut names = HashSet::new();
    for tool in tools {
        if let Some(name) = tool["custom"]["name"].as_str() {
            names.insert(name.to_owned());
            *tool = function(name, &tool["custom"]);
        }
    }
    names
}
