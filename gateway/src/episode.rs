//! A session that has ended, as an Episode: its task, its score, and its delivered calls by trajectory.

use serde_json::{Map, Value, json};

use crate::session::SessionState;
use crate::store::{Reader, Result, TraceFilter};
use crate::trace::Trace;

/// A page ends with the episode that takes it past this size.
const PAGE_BYTES: usize = 16 << 20;
const DEFAULT_TRAJECTORY: &str = "agent";

/// The JSON of the episodes that reached `state` after the cursor `after`, and the cursor that follows them.
pub(crate) fn page(reader: Reader, state: SessionState, after: i64, limit: usize) -> Result<(Vec<String>, i64)> {
    let (mut episodes, mut cursor, mut bytes) = (Vec::new(), after, 0);
    for (position, uid) in reader.outcomes_after(state, after, limit)? {
        let episode = assemble(reader, &uid)?.to_string();
        (cursor, bytes) = (position, bytes + episode.len());
        episodes.push(episode);
        if bytes > PAGE_BYTES {
            break;
        }
    }
    Ok((episodes, cursor))
}

fn assemble(reader: Reader, uid: &str) -> Result<Value> {
    let (closed, scored) = (reader.outcome(uid, SessionState::Closed)?, reader.outcome(uid, SessionState::Scored)?);
    let said = |field: &str| if scored[field].is_null() { &closed[field] } else { &scored[field] };
    let mut steps = Map::new();
    let mut last_reply = Value::Null;
    let mut traces = reader.traces(TraceFilter { sessions: Some(vec![uid.into()]), ..TraceFilter::default() })?;
    while let page @ [_, ..] = &traces.next_page(reader)?[..] {
        for trace in page {
            last_reply = trace.response_message["content"].clone();
            if let Value::Array(steps) =
                steps.entry(trace.agent.as_deref().unwrap_or(DEFAULT_TRAJECTORY)).or_insert(json!([]))
            {
                steps.push(step(trace));
            }
        }
    }
    let trajectories = steps.into_iter().enumerate().map(|(index, (name, steps))| {
        let reward = scored["trajectories"].get(&name).unwrap_or(&scored["reward"]);
        json!({"uid": format!("{uid}:{index}"), "name": name, "reward": reward, "signals": scored["signals"], "steps": steps})
    });
    let mut artifacts = said("artifacts").as_object().cloned().unwrap_or_default();
    artifacts.entry("answer").or_insert(last_reply);
    Ok(json!({
        "id": uid,
        "session_uid": uid,
        "task": task(said("task_id"), said("task")),
        "reward": scored["reward"],
        "is_correct": scored["is_correct"] == true,
        "artifacts": artifacts,
        "metadata": reader.session(uid)?.map(|session| session.metadata),
        "trajectories": trajectories.collect::<Value>(),
    }))
}

/// `task` may be a whole task, a dataset's row, or only an instruction.
fn task(id: &Value, task: &Value) -> Value {
    let id = [id, &task["id"]].into_iter().find(|id| !id.is_null());
    let id = id.map(|id| id.as_str().map_or_else(|| id.to_string(), String::from));
    let Value::Object(row) = task else { return json!({"id": id, "instruction": task, "metadata": {}}) };
    let instruction = ["instruction", "question", "prompt", "problem"].into_iter().find_map(|field| row.get(field));
    json!({"id": id, "instruction": instruction, "metadata": row.get("metadata").unwrap_or(task)})
}

fn step(trace: &Trace) -> Value {
    let mut metadata = trace.metadata.clone();
    metadata.extend([("finish_reason".into(), json!(trace.finish_reason)), ("model".into(), json!(trace.model))]);
    json!({
        "id": trace.trace_id,
        "input": crate::json::lossy(trace.messages.get().as_bytes()),
        "output": trace.response_message,
        "prompt_ids": trace.prompt_token_ids,
        "response_ids": trace.completion_token_ids,
        "logprobs": trace.logprobs,
        "weight_version": trace.weight_version,
        "metadata": metadata,
    })
}
