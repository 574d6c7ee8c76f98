//! llama.cpp's server, whose token data is whole in one place only: the `tokens` of a reply that was not streamed.
//!
//! It returns no prompt ids, and no logprob for a token that ends inside a character or belongs to a stop string.
//! This module asks it for both, and gives the reply the shape of vLLM's.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Route;
use crate::call::MISSING_LOGPROB;
use crate::error::ApiError;
use crate::workers::Worker;

/// How many of the likeliest tokens are asked for in turn, to find one. The whole vocabulary takes megabytes.
const SEARCH_WIDTHS: [usize; 3] = [32, 2048, 1 << 20];

/// One request for each choice: with several, the server counts and lists the tokens of only one.
pub(super) async fn complete(worker: &Worker, route: Route, body: &[u8], choices: usize) -> Result<Bytes, ApiError> {
    let mut request: Map<String, Value> =
        serde_json::from_slice(body).map_err(|it| ApiError::invalid(it.to_string()))?;
    let samples = request.shift_remove("n").and_then(|n| n.as_u64()).unwrap_or(1) as usize;
    if samples != choices {
        return Err(ApiError::unsupported("a llama.cpp worker takes one `prompt` for each call"));
    }
    match route {
        // Left out, it is 20.
        Route::Chat if request.get("logprobs") == Some(&true.into()) => {
            _ = request.entry("top_logprobs").or_insert(1.into())
        }
        Route::Completions if request.get("logprobs") == Some(&0.into()) => request["logprobs"] = 1.into(),
        _ => {}
    }
    let prompt = prompt_ids(worker, route, &request).await?;
    let replies = (0..samples).map(|index| one_choice(worker, route, request.clone(), index, &prompt));
    let mut replies = futures::future::try_join_all(replies).await?;
    let counts = replies.iter().map(|reply| reply["usage"]["completion_tokens"].as_u64());
    let sampled: Option<u64> = counts.sum();
    let all_choices: Vec<Value> = replies.iter_mut().map(|reply| reply["choices"][0].take()).collect();
    let mut reply = replies.swap_remove(0);
    if let Some((sampled, prompt)) = sampled.zip(reply["usage"]["prompt_tokens"].as_u64()) {
        (reply["usage"]["completion_tokens"], reply["usage"]["total_tokens"]) =
            (sampled.into(), (prompt + sampled).into());
    }
    (reply["choices"], reply["prompt_token_ids"]) = (all_choices.into(), prompt.into());
    Ok(reply.to_string().into())
}

/// Empty if the server cannot say, which makes the trace untrainable.
async fn prompt_ids(worker: &Worker, route: Route, request: &Map<String, Value>) -> Result<Vec<u32>, ApiError> {
    let ask =
        async |path: &str, body: Value| match worker.post_for_json(&(worker.root_url() + path), body.to_string()).await
        {
            Err(error) if error.status.is_client_error() => Ok(Value::Null),
            answer => answer,
        };
    let prompt = match route {
        Route::Chat => ask("/apply-template", request.clone().into()).await?["prompt"].clone(),
        Route::Completions => request.get("prompt").cloned().unwrap_or_default(),
    };
    let prompt = if prompt[0].is_string() || prompt[0].is_array() { &prompt[0] } else { &prompt };
    if !prompt.is_string() {
        return Ok(ids(prompt));
    }
    Ok(ids(&ask("/tokenize", json!({"content": prompt, "add_special": true, "parse_special": true})).await?["tokens"]))
}

async fn one_choice(
    worker: &Worker,
    route: Route,
    mut request: Map<String, Value>,
    index: usize,
    prompt: &[u32],
) -> Result<Value, ApiError> {
    if let Some(seed) = request.get("seed").and_then(Value::as_u64) {
        request["seed"] = seed.wrapping_add(index as u64).into();
    }
    request.extend([("verbose".into(), true.into()), ("return_tokens".into(), true.into())]);
    let wants_logprobs = request.get("logprobs").is_some_and(|asked| asked != false);
    let mut reply = worker.post_for_json(&(worker.api_url() + route.path()), Value::from(request).to_string()).await?;
    let native = reply.as_object_mut().and_then(|reply| reply.shift_remove("__verbose")).unwrap_or_default();
    let Some(choice) = reply.pointer_mut("/choices/0").and_then(Value::as_object_mut) else {
        return Err(ApiError::upstream(format!("worker {}'s reply has no choices", worker.id)));
    };
    let listed = choice.get("logprobs").map_or(&Value::Null, |logprobs| &logprobs["content"]);
    let listed_ids = || ids(&listed.as_array().into_iter().flatten().map(|entry| entry["id"].clone()).collect());
    let tokens = if native["tokens"].is_array() { ids(&native["tokens"]) } else { listed_ids() };
    if wants_logprobs && !prompt.is_empty() {
        let entries = whole_logprobs(worker, prompt, &tokens, listed).await?;
        choice.insert("logprobs".into(), json!({"content": entries}));
    }
    choice.extend([("index".into(), index.into()), ("token_ids".into(), tokens.into())]);
    Ok(reply)
}

pub(crate) fn ids(list: &Value) -> Vec<u32> {
    Vec::deserialize(list).unwrap_or_default()
}

/// An entry with a `logprob` for each token: the one in `listed` if it is there, else one from a request of its own.
pub(crate) async fn whole_logprobs(
    worker: &Worker,
    prompt: &[u32],
    tokens: &[u32],
    listed: &Value,
) -> Result<Vec<Value>, ApiError> {
    let listed = listed.as_array().map_or(&[][..], Vec::as_slice);
    let mut entries = Vec::with_capacity(tokens.len());
    for (position, entry) in align(tokens, listed).into_iter().enumerate() {
        entries.push(match entry {
            Some(entry) => entry.clone(),
            None => look_up(worker, &[prompt, &tokens[..position]].concat(), tokens[position]).await?,
        });
    }
    Ok(entries)
}

/// The entries are those of some of the tokens, in order. A token keeps its entry only if no other could own it.
fn align<'a>(tokens: &[u32], listed: &'a [Value]) -> Vec<Option<&'a Value>> {
    let (mut forward, mut backward) = (0..tokens.len(), 0..tokens.len());
    let earliest = listed.iter().map(|entry| forward.find(|at| entry["id"] == tokens[*at]));
    let latest: Vec<_> = listed.iter().rev().map(|entry| backward.rfind(|at| entry["id"] == tokens[*at])).collect();
    let mut aligned = vec![None; tokens.len()];
    for ((entry, first), last) in listed.iter().zip(earliest).zip(latest.into_iter().rev()) {
        if let Some(position) = first.filter(|_| first == last) {
            aligned[position] = Some(entry);
        }
    }
    aligned
}

/// The model's own logprob of `token` after `context`, from the list of the likeliest tokens at that place.
async fn look_up(worker: &Worker, context: &[u32], token: u32) -> Result<Value, ApiError> {
    for width in SEARCH_WIDTHS {
        // The grammar makes it sample a whole character, without which it lists nothing.
        let request = json!({"prompt": context, "n_predict": 1, "n_probs": width, "grammar": r#"root ::= "a""#});
        let reply = worker.post_for_json(&(worker.root_url() + "/completion"), request.to_string()).await?;
        let likeliest = reply["completion_probabilities"][0]["top_logprobs"].as_array().into_iter().flatten();
        if let Some(Value::Object(mut entry)) = likeliest.into_iter().find(|entry| entry["id"] == token).cloned() {
            entry.insert("top_logprobs".into(), json!([]));
            return Ok(entry.into());
        }
    }
    Ok(json!({"id": token, "token": "", "bytes": [], "logprob": MISSING_LOGPROB, "top_logprobs": []}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_that_either_of_two_tokens_could_own_is_not_used() {
        let listed = [1, 7, 2].map(|id| json!({"id": id}));
        let kept = |tokens: &[u32]| Vec::from_iter(align(tokens, &listed).iter().map(Option::is_some));
        assert_eq!(kept(&[1, 7, 2]), [true, true, true]);
        assert_eq!(kept(&[1, 9, 7, 2, 5]), [true, false, true, true, false]);
        assert_eq!(kept(&[1, 7, 7, 2]), [true, false, false, true]);
    }
}
