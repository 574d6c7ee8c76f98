//! The tools that a client runs, but whose definitions Anthropic keeps. A request names only their
//! type, so a model that is not Claude needs to be told what they take.

use serde_json::{Value, json};

use crate::dialect::transcript::function_tool;

/// The function for a tool of such a type, whatever the date that ends the type.
pub(super) fn function(tool: &Value) -> Option<Value> {
    let (family, _date) = tool["type"].as_str()?.rsplit_once('_')?;
    let definition = match family {
        "bash" => bash(),
        "text_editor" => text_editor(),
        "memory" => memory(),
        _ => return None,
    };
    let name = tool["name"].as_str()?;
    Some(function_tool(name, &definition, &definition["parameters"]))
}

fn text(description: &str) -> Value {
    json!({"type": "string", "description": description})
}

fn bash() -> Value {
    let properties = json!({
        "command": text("The command to run."),
        "restart": {"type": "boolean", "description": "Starts a new shell, in place of a command."},
    });
    json!({
        "description": "Runs a command in a bash shell that keeps its state between calls.",
        "parameters": {"type": "object", "properties": properties},
    })
}

fn text_editor() -> Value {
    let mut properties = file_properties(&["view", "create", "str_replace", "insert"]);
    // Clients of the older versions look for the inserted text here.
    properties["new_str"] = text("For str_replace, the new text. For insert, as `insert_text`.");
    json!({
        "description": "Views, creates and edits text files.",
        "parameters": {"type": "object", "properties": properties, "required": ["command", "path"]},
    })
}

fn memory() -> Value {
    let commands = [
        "view",
        "create",
        "str_replace",
        "insert",
        "delete",
        "rename",
    ];
    let mut properties = file_properties(&commands);
    properties["old_path"] = text("For rename, the path now.");
    properties["new_path"] = text("For rename, the new path.");
    json!({
        "description": "Keeps notes between conversations, as files under /memories.",
        "parameters": {"type": "object", "properties": properties, "required": ["command"]},
    })
}

fn file_properties(commands: &[&str]) -> Value {
    json!({
        "command": {"type": "string", "enum": commands, "description": "What to do."},
        "path": text("The path of a file, or for view of a folder."),
        "view_range": {
            "type": "array",
            "items": {"type": "integer"},
            "description": "For view, the first line and the last. -1 is the end of the file.",
        },
        "file_text": text("For create, the file's content."),
        "old_str": text("For str_replace, the text to replace. It must occur exactly once."),
        "new_str": text("For str_replace, the new text."),
        "insert_line": {"type": "integer", "description": "For insert, the line to insert after."},
        "insert_text": text("For insert, the text to insert."),
    })
}
