//! Reads a setting that is a list of words, which may also be written as one line.

use serde::de::{Deserialize, Deserializer, Error};
use serde_json::Value;

/// A line is split as a shell would split it. A number in a list is a word like any other.
pub(super) fn deserialize<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Null => Ok(Vec::new()),
        Value::String(line) => {
            shlex::split(&line).ok_or_else(|| Error::custom("a quote is not closed"))
        }
        Value::Array(items) => Ok(items.into_iter().map(word).collect()),
        _ => Err(Error::custom(
            "expected a list of words, or one line of them",
        )),
    }
}

fn word(item: Value) -> String {
    match item {
        Value::String(text) => text,
        other => other.to_string(),
    }
}

/// Reads such words as choices.
pub(super) fn choices<'de, D: Deserializer<'de>, T: serde::de::DeserializeOwned>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    serde_json::from_value(deserialize(deserializer)?.into()).map_err(Error::custom)
}
