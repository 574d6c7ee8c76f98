//! What the gateway notes about a call. Its JSON is a trace's `metadata`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A field that has nothing to say is left out of the JSON.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct CallFacts {
    /// The parts of a request that only its own provider, or another template, could serve.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ignored: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branch: Option<Branch>,
    /// The id of the trace whose token ids this call's prompt starts with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub continues: Option<String>,
    /// The training run whose policy answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// Whether a grammar or a like setting limited what could be sampled.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub constrained: bool,
    /// How the reply was held to a schema or a forced call, if it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steered_by: Option<SteeredBy>,
    /// Whether its tools were shown in our format, since the model's template has none.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub generic_tool_format: bool,
    /// The variables that the gateway gave the chat template.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub chat_template_kwargs: Map<String, Value>,
    /// The grammar, if the trainer replays it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grammar: Option<String>,
    /// The versions that took over from the trace's `weight_version` in mid-reply.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub later_weight_versions: Vec<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<CallError>,
    /// Why the call cannot be trained on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub untrainable: Option<String>,
}

impl CallFacts {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum SteeredBy {
    /// The sampler could draw nothing else.
    Grammar,
    /// The prompt showed the schema or began the call, and the model was free.
    Prompt,
}

/// Where a conversation left the earlier call that it follows furthest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Branch {
    /// The id of that call's trace.
    pub from: String,
    /// The index of the message at which the two part.
    pub message: usize,
    /// Why the prompt could not continue that call's token ids.
    pub reason: String,
}

/// The error that a failed call's client got.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CallError {
    /// Its HTTP status.
    pub status: u16,
    /// Its kind, such as `context_length_exceeded`.
    pub code: String,
    /// Its text.
    pub message: String,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn stored_metadata_reads_back_as_the_same_json() {
        let stored = json!({
            "ignored": ["tool web_search"],
            "branch": {"from": "a", "message": 2, "reason": "edited"},
            "continues": "b",
            "run": "r",
            "constrained": true,
            "later_weight_versions": [4],
            "error": {"status": 502, "code": "upstream_error", "message": "gone"},
            "untrainable": "the reply was not delivered",
        });
        let facts = CallFacts::deserialize(&stored).unwrap();
        assert_eq!(json!(facts).to_string(), stored.to_string());
        assert_eq!(json!(CallFacts::default()), json!({}));
    }
}
