//! Finds the types that a tool's JSON schema gives its arguments.

use serde_json::Value;

use super::literal;

/// References can form a cycle, so at most this many parts of a schema are looked at.
const MAX_ALTERNATIVES: usize = 256;

/// A part of a schema.
#[derive(Clone, Copy)]
pub(super) struct Schema<'a> {
    node: &'a Value,
    /// What references start from.
    root: &'a Value,
}

impl<'a> Schema<'a> {
    pub fn of(root: &'a Value) -> Self {
        Self { node: root, root }
    }

    pub fn property(self, key: &str) -> Self {
        let objects = self.alternatives();
        let node = objects.iter().find_map(|node| node["properties"].get(key));
        Self {
            node: node.unwrap_or(&self.node["additionalProperties"]),
            ..self
        }
    }

    /// The plain schemas that this one offers, with references and unions resolved.
    fn alternatives(self) -> Vec<&'a Value> {
        let mut plain = Vec::new();
        let mut pending = vec![self.node];
        for _ in 0..MAX_ALTERNATIVES {
            let Some(node) = pending.pop() else {
                break;
            };
            let reference = node["$ref"].as_str().and_then(|to| to.strip_prefix('#'));
            let mut unions = ["anyOf", "oneOf", "allOf"].into_iter();
            if let Some(target) = reference.and_then(|pointer| self.root.pointer(pointer)) {
                pending.push(target);
            } else if let Some(members) = unions.find_map(|key| node[key].as_array()) {
                plain.push(node);
                pending.extend(members.iter().rev());
            } else {
                plain.push(node);
            }
        }
        plain
    }

    /// Whether the schema names a type itself. One that says nothing names none.
    fn names_type(self, name: &str) -> bool {
        let mut alternatives = self.alternatives().into_iter();
        alternatives.any(|node| types_of(node).contains(&name))
    }

    /// Whether the schema names the string type, and lists no values or this one among them.
    fn takes_string(self, text: &str) -> bool {
        self.alternatives().into_iter().any(|node| {
            let is_listed = match (node["enum"].as_array(), node.get("const")) {
                (Some(values), _) => values.iter().any(|value| value == text),
                (None, Some(value)) => value == text,
                (None, None) => true,
            };
            is_listed && types_of(node).contains(&"string")
        })
    }

    /// Gives a value that was written as plain text its type.
    pub(super) fn read_text(self, text: &str) -> Value {
        let value = match literal::read_whole(text) {
            // A string is written without quotes, so any that it has are its own.
            None | Some(Value::String(_)) => return text.into(),
            Some(value) => value,
        };
        let is_scalar = value.is_boolean() || value.is_number();
        if self.takes_string(text) && (is_scalar || !self.names_type(type_of(&value))) {
            return text.into();
        }
        self.in_place_of(text).unwrap_or(value)
    }

    /// The value that a string stands for, if the schema wants that value and not the string.
    pub(super) fn in_place_of(self, text: &str) -> Option<Value> {
        if self.takes_string(text) {
            return None;
        }
        let value = literal::read_whole(text)?;
        if self.names_type(type_of(&value)) || value.is_number() && self.names_type("number") {
            return Some(value);
        }
        // JSON Schema counts 3.0 as an integer, and many tools do not.
        let whole = value.as_f64().filter(|number| number.fract() == 0.0)?;
        (self.names_type("integer") && whole.abs() < 1e15).then(|| (whole as i64).into())
    }
}

/// The types that a plain schema names, directly or by listing its values.
pub(crate) fn types_of(node: &Value) -> Vec<&str> {
    match (&node["type"], &node["enum"], node.get("const")) {
        (Value::String(name), _, _) => vec![name],
        (Value::Array(names), _, _) => names.iter().filter_map(Value::as_str).collect(),
        (_, Value::Array(values), _) => values.iter().map(type_of).collect(),
        (_, _, Some(value)) => vec![type_of(value)],
        _ => Vec::new(),
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
