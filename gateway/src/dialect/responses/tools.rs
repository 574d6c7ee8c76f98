//! Shows a request's tools to the model as functions, and gives each call back in its tool's form.
//!
//! A call must come out of that round trip as the arguments that the model wrote. Otherwise the
//! next prompt could not continue the ids of the last.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::chat::custom_tool;
use crate::dialect::transcript::{function_tool, parts_of};
use crate::error::ApiError;
use crate::limits::MAX_ID_BYTES;

/// The tool behind each function that the model is shown, by the function's name.
#[derive(Default)]
pub(super) struct Toolbox(HashMap<String, Tool>);

struct Tool {
    kind: Kind,
    name: String,
    namespace: Option<String>,
}

/// The kinds of tool that a client runs itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Function,
    Custom,
    Shell,
    LocalShell,
    ApplyPatch,
}

impl Kind {
    const ALL: [Self; 5] = [
        Self::Function,
        Self::Custom,
        Self::Shell,
        Self::LocalShell,
        Self::ApplyPatch,
    ];

    /// The `type` of such a tool, which is also the name of one that has no other.
    fn tool_type(self) -> &'static str {
        match self {
            Self::Function => "function",
            Self::Custom => "custom",
            Self::Shell => "shell",
            Self::LocalShell => "local_shell",
            Self::ApplyPatch => "apply_patch",
        }
    }

    fn call_type(self) -> &'static str {
        match self {
            Self::Function => "function_call",
            Self::Custom => "custom_tool_call",
            Self::Shell => "shell_call",
            Self::LocalShell => "local_shell_call",
            Self::ApplyPatch => "apply_patch_call",
        }
    }

    pub fn of_tool(tool_type: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|kind| kind.tool_type() == tool_type)
    }

    pub fn of_call(item_type: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|kind| kind.call_type() == item_type)
    }

    /// The name of the function that a call, or a `tool_choice`, stands for.
    pub fn function_name(self, item: &Value) -> String {
        let name = match self {
            Self::Function | Self::Custom => item["name"].as_str().unwrap_or_default(),
            _ => self.tool_type(),
        };
        flat_name(item["namespace"].as_str(), name)
    }

    /// The arguments that a call item stands for.
    pub fn arguments(self, item: &Value) -> Value {
        let mut arguments = match self {
            Self::Function => return item["arguments"].clone(),
            Self::Custom => custom_tool::arguments(&item["input"]),
            Self::Shell | Self::LocalShell => item["action"].clone(),
            Self::ApplyPatch => item["operation"].clone(),
        };
        // SDKs send a null for each field that they did not get.
        if let Value::Object(fields) = &mut arguments {
            fields.retain(|_, value| !value.is_null());
            if self == Self::LocalShell {
                fields.retain(|key, value| key != "type" && *value != json!({}));
            }
        }
        arguments.to_string().into()
    }
}

impl Toolbox {
    /// Takes in a request's tools, and returns their functions. Those that only OpenAI could run
    /// are noted in `ignored`: Codex always offers web search, so a refusal would shut it out.
    pub fn fill(
        &mut self,
        tools: &[Value],
        ignored: &mut Vec<String>,
    ) -> Result<Vec<Value>, ApiError> {
        let mut functions = Vec::new();
        for tool in tools {
            let namespace = tool["name"]
                .as_str()
                .filter(|_| tool["type"] == "namespace");
            // The name is repeated for each of its tools.
            if namespace.is_some_and(|name| name.len() > MAX_ID_BYTES) {
                return Err(ApiError::invalid(format!(
                    "a namespace's name may take {MAX_ID_BYTES} bytes"
                )));
            }
            let members = parts_of(if namespace.is_some() {
                &tool["tools"]
            } else {
                tool
            });
            for member in members.iter() {
                match self.add(member, namespace)? {
                    Some(function) => functions.push(function),
                    None => ignored.push(format!("tool {}", member["type"].as_str().unwrap_or(""))),
                }
            }
        }
        Ok(functions)
    }

    fn add(&mut self, tool: &Value, namespace: Option<&str>) -> Result<Option<Value>, ApiError> {
        let unnamed =
            || ApiError::unsupported("a tool must have a `type`, and a function a `name`");
        let Some(kind) = Kind::of_tool(tool["type"].as_str().ok_or_else(unnamed)?) else {
            return Ok(None);
        };
        let environment = tool["environment"]["type"].as_str();
        if environment.is_some_and(|environment| environment != "local") {
            return Ok(None);
        }
        let name = match kind {
            Kind::Function | Kind::Custom => tool["name"].as_str().ok_or_else(unnamed)?,
            _ => kind.tool_type(),
        };
        let flat = flat_name(namespace, name);
        let function = match kind {
            Kind::Function => function_tool(&flat, tool, &tool["parameters"]),
            Kind::Custom => custom_tool::function(&flat, tool),
            Kind::Shell => shell(&flat, &tool["environment"]["skills"]),
            Kind::LocalShell => local_shell(&flat),
            Kind::ApplyPatch => apply_patch(&flat),
        };
        let known = Tool {
            kind,
            name: name.into(),
            namespace: namespace.map(String::from),
        };
        if self
            .0
            .insert(flat, known)
            .is_some_and(|other| other.kind != kind)
        {
            return Err(ApiError::invalid(format!(
                "two tools are both called `{name}`"
            )));
        }
        Ok(Some(function))
    }

    pub fn kind_of(&self, function: &str) -> Kind {
        self.0
            .get(function)
            .map_or(Kind::Function, |tool| tool.kind)
    }

    /// The item for a call of `function`. `arguments` is empty while the item is being written.
    pub fn call_item(&self, function: &str, call_id: &str, arguments: &str) -> Value {
        let kind = self.kind_of(function);
        let tool = self.0.get(function);
        let mut item = json!({"type": kind.call_type(), "call_id": call_id});
        if matches!(kind, Kind::Function | Kind::Custom) {
            item["name"] = tool.map_or(function, |tool| &tool.name).into();
        }
        if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_deref()) {
            item["namespace"] = namespace.into();
        }
        // SDKs need these fields even where the model has left them out.
        let over = |mut defaults: Value| {
            if let Ok(Value::Object(given)) = serde_json::from_str(arguments) {
                for (key, value) in given {
                    defaults[key] = value;
                }
            }
            defaults
        };
        match kind {
            Kind::Function => item["arguments"] = arguments.into(),
            Kind::Custom => item["input"] = custom_tool::input(arguments).into(),
            Kind::Shell => item["action"] = over(json!({"commands": []})),
            Kind::LocalShell => {
                item["action"] = over(json!({"type": "exec", "command": [], "env": {}}))
            }
            Kind::ApplyPatch => {
                item["operation"] = over(json!({"type": "update_file", "path": ""}))
            }
        }
        item
    }
}

/// Chat Completions has no namespaces.
fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{namespace}__{name}"),
        None => name.into(),
    }
}

/// What a shell's commands printed, and how each ended.
pub(super) fn shell_output(outputs: &[Value]) -> String {
    let mut lines = Vec::new();
    for output in outputs {
        for stream in ["stdout", "stderr"] {
            let text = output[stream].as_str().unwrap_or_default();
            if !text.is_empty() {
                lines.push(text.strip_suffix('\n').unwrap_or(text).to_owned());
            }
        }
        lines.push(match output["outcome"]["exit_code"].as_i64() {
            Some(code) => format!("[exit code {code}]"),
            None => "[timed out]".into(),
        });
    }
    lines.join("\n")
}

fn described(name: &str, description: &str, properties: Value, required: &[&str]) -> Value {
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    function_tool(name, &json!({"description": description}), &parameters)
}

fn shell(name: &str, skills: &Value) -> Value {
    let mut description = String::from("Runs shell commands in turn, and returns their output.");
    if skills.is_array() {
        description += &format!(" Each of these skills has a SKILL.md in its folder: {skills}");
    }
    let properties = json!({
        "commands": {"type": "array", "items": {"type": "string"}, "description": "The command lines."},
        "timeout_ms": {"type": "integer", "description": "How long they may take."},
        "max_output_length": {"type": "integer", "description": "The most characters to return."},
    });
    described(name, &description, properties, &["commands"])
}

fn local_shell(name: &str) -> Value {
    let properties = json!({
        "command": {
            "type": "array",
            "items": {"type": "string"},
            "description": "The program, and then its arguments.",
        },
        "working_directory": {"type": "string", "description": "Where it starts."},
        "timeout_ms": {"type": "integer", "description": "How long it may take."},
    });
    described(
        name,
        "Runs a program, and returns its output.",
        properties,
        &["command"],
    )
}

fn apply_patch(name: &str) -> Value {
    let diff = "For create_file, each line of the file with + before it. For update_file, hunks \
                that start with a line @@, in which each line starts with a space if it stays, - \
                if it goes and + if it is new. Leave it out for delete_file.";
    let properties = json!({
        "type": {
            "type": "string",
            "enum": ["create_file", "update_file", "delete_file"],
            "description": "What to do.",
        },
        "path": {"type": "string", "description": "The file's path."},
        "diff": {"type": "string", "description": diff},
    });
    described(
        name,
        "Creates, changes or deletes one file.",
        properties,
        &["type", "path"],
    )
}
