//! Writes tool calls in a [`CallForm`], for a template that cannot write them itself.

use serde_json::Value;

use super::format::{Arguments, CallForm, Pairs, Values};

/// Prints a value as JSON.
pub(crate) type Print = fn(&Value) -> String;

/// A call that is to be written.
pub(crate) struct Written<'a> {
    pub name: &'a str,
    pub arguments: &'a Value,
}

impl CallForm {
    pub fn write(&self, calls: &[Written], print: Print) -> String {
        let mut text = String::new();
        for (index, call) in calls.iter().enumerate() {
            if index == 0 {
                text += &self.first.write(call.name, index);
            } else if let Some(next) = &self.next {
                text += &next.write(call.name, index);
            } else {
                text += &self.last.write("", index - 1);
                text += &self.first.write(call.name, index);
            }
            text += &match &self.arguments {
                Arguments::Pairs(pairs) => pairs.write(call.arguments, print),
                Arguments::Object(_) | Arguments::Envelope(_) => print(call.arguments),
            };
        }
        if let Some(index) = calls.len().checked_sub(1) {
            text += &self.last.write("", index);
        }
        text
    }
}

impl Pairs {
    fn write(&self, arguments: &Value, print: Print) -> String {
        let mut written = Vec::new();
        match arguments {
            Value::Object(entries) => {
                for (key, value) in entries {
                    written.push(self.write_one(key, value, print));
                }
            }
            unparsed => written.push(self.write_one("arguments", unparsed, print)),
        }
        written.join(&self.separator)
    }

    fn write_one(&self, key: &str, value: &Value, print: Print) -> String {
        let assignment = &self.assignment;
        let assigned = match (&self.values, value) {
            (Values::Text, Value::String(text)) => format!("{assignment}{text}"),
            (Values::Labelled { string_assignment }, Value::String(text)) => {
                format!("{string_assignment}{text}")
            }
            _ => format!("{assignment}{}", print(value)),
        };
        format!("{}{key}{assigned}{}", self.opening, self.closing)
    }
}
