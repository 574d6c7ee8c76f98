//! Server-sent events.

use serde_json::Value;

pub(crate) const DONE: &[u8] = b"data: [DONE]\n\n";

pub(crate) fn push_data(events: &mut Vec<u8>, data: &Value) {
    events.extend_from_slice(format!("data: {data}\n\n").as_bytes());
}
