//! Finds the earlier call that a request goes on from, or says where it leaves them all.

use std::collections::HashMap;

use crate::chat::Vocabulary;
use crate::chat::conversation::Message;
use crate::store::{self, CallHistory, Reader, StoredReply};
use crate::trace::{Branch, History, Trace};

/// How many of a session's latest calls are compared with a request, to say where it left them.
const COMPARED_CALLS: usize = 4;

/// An earlier call whose conversation and reply are the start of a request's messages.
pub(super) struct Parent {
    pub reply: StoredReply,
    /// Where its reply stands among the request's messages.
    pub reply_index: usize,
}

/// Finds the call that covers the most of `messages`, and the latest one if several do.
/// `histories` has the hash of the conversation after each message.
pub(super) fn find_parent(
    reader: Reader,
    calls: &[CallHistory],
    histories: &[History],
    messages: &[Message],
    vocabulary: &Vocabulary,
) -> store::Result<Option<Parent>> {
    let mut by_history: HashMap<History, Vec<&str>> = HashMap::new();
    for call in calls {
        by_history
            .entry(call.history)
            .or_default()
            .push(&call.trace_id);
    }

    for (reply_index, history) in histories.iter().enumerate().rev() {
        let Some(trace_ids) = by_history.get(history) else {
            continue;
        };
        let reasoning = messages[reply_index].reasoning.trim();
        for trace_id in trace_ids.iter().rev() {
            let Some(reply) = reader.reply(trace_id)? else {
                continue;
            };
            // A client may leave reasoning out. One that sends other reasoning has edited it.
            // What stands before the sampled reasoning is a prefill, which the ids hold too.
            let sampled = reply.message["reasoning_content"].as_str().map(str::trim);
            let is_same = |sampled: &str| {
                let start = reasoning.strip_suffix(sampled).map(str::trim_end);
                start.is_some_and(|start| {
                    start.is_empty() || prompt_ends_with(&reply, start, vocabulary)
                })
            };
            if reasoning.is_empty() || sampled.is_some_and(is_same) {
                return Ok(Some(Parent { reply, reply_index }));
            }
        }
    }
    Ok(None)
}

fn prompt_ends_with(reply: &StoredReply, text: &str, vocabulary: &Vocabulary) -> bool {
    let prompt = vocabulary.decode(&reply.ids[..reply.prompt_length]);
    prompt.is_ok_and(|prompt| prompt.trim_end().ends_with(text))
}

/// Says where `messages`, which end in a reply, leave the recent call that they follow furthest.
pub(super) fn explain_branch(
    reader: Reader,
    calls: &[CallHistory],
    messages: &[Message],
) -> store::Result<Option<Branch>> {
    let histories = History::default().along(messages);
    let mut closest = None;
    let mut most_shared = 0;
    for call in calls.iter().rev().take(COMPARED_CALLS) {
        let Some(trace) = reader.trace(&call.trace_id)? else {
            continue;
        };
        let shared = count_shared_messages(&histories, &trace);
        if closest.is_none() || shared > most_shared {
            closest = Some(trace.trace_id);
            most_shared = shared;
        }
    }
    let Some(from) = closest else {
        return Ok(None);
    };

    let branch = match messages.get(most_shared) {
        Some(message) => Branch {
            from,
            message: most_shared,
            reason: format!(
                "this {} message is not in the earlier call",
                message.role.name()
            ),
        },
        None => Branch {
            from,
            message: most_shared - 1,
            reason:
                "the messages are the same, but the tools, the reasoning or the template differ"
                    .into(),
        },
    };
    Ok(Some(branch))
}

/// Counts the leading messages that a conversation, given by its `histories`, has in common with
/// the conversation and reply of `trace`.
fn count_shared_messages(histories: &[History], trace: &Trace) -> usize {
    let sent = crate::wire::json::lossy(trace.messages.get().as_bytes());
    let sent = sent.as_array().map(Vec::as_slice).unwrap_or_default();
    let messages: Vec<Message> = sent
        .iter()
        .chain([&trace.response_message])
        .map_while(|message| Message::parse(message).ok())
        .collect();

    let earlier_histories = History::default().along(&messages);
    std::iter::zip(histories, &earlier_histories)
        .take_while(|(ours, earlier)| ours == earlier)
        .count()
}
