//! Shows a session's calls as a tree of messages and as rows of tokens.
//!
//! Each call repeats its history, which is shown only once.

use serde_json::{Map, Value, json};

use super::Vocabularies;
use super::messages::{hash_of, prefix_hashes, reasoning_of, with_answered_calls};
use crate::episode::rows::{MergedRow, merge_call};
use crate::store::{Reader, Result, TraceFilter};
use crate::trace::Trace;

const MAX_CALLS: usize = 2000;
/// Once all rows together hold this many tokens, those of later calls are left out.
const MAX_TOKENS: usize = 500_000;
/// Once this much text is shown, later calls are left out. A prompt that is sent again and again
/// continues no reply, so it is shown each time.
const MAX_TEXT_BYTES: usize = 16 << 20;

/// One model call.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Call {
    pub id: String,
    pub model: String,
    pub messages: Vec<Value>,
    pub prompt_ids: Vec<u32>,
    pub reply_ids: Vec<u32>,
    /// The fields that the page gets as they are, such as `reply`, `logprobs` and `metadata`.
    pub shown: Map<String, Value>,
}

impl From<Trace> for Call {
    fn from(trace: Trace) -> Self {
        let shown = json!({
            "reply": trace.response_message,
            "logprobs": trace.logprobs,
            "agent": trace.agent,
            "status": trace.status,
            "finish_reason": trace.finish_reason,
            "weight_version": trace.weight_version,
            "metadata": trace.metadata,
            "tokens": trace.token_counts,
        });
        Self {
            id: trace.trace_id,
            model: trace.model,
            messages: serde_json::from_str(trace.messages.get()).unwrap_or_default(),
            prompt_ids: trace.prompt_token_ids,
            reply_ids: trace.completion_token_ids,
            shown: serde_json::from_value(shown).unwrap_or_default(),
        }
    }
}

/// What is remembered of a call, to find the calls that continue it.
struct EarlierCall {
    id: String,
    model: String,
    message_count: usize,
    /// The hash of all the messages that it sent.
    hash: u64,
    reply_hash: u64,
    is_delivered: bool,
}

/// The earlier call that a call follows.
#[derive(Clone, Copy)]
struct Parent {
    index: usize,
    /// Whether the agent sent something else in place of that call's reply.
    is_rewritten: bool,
}

/// A session's calls, which are added in the order in which they were made.
#[derive(Default)]
pub struct Conversation {
    /// The calls as the page gets them.
    calls: Vec<Value>,
    /// It has an entry for each of `calls`.
    earlier: Vec<EarlierCall>,
    rows: Vec<MergedRow>,
    text_bytes: usize,
    is_cut: bool,
}

impl Conversation {
    pub(super) fn of_session(reader: Reader, uid: &str) -> Result<Self> {
        let filter = TraceFilter {
            sessions: Some(vec![uid.into()]),
            all_statuses: true,
            limit: Some(MAX_CALLS + 1),
            ..Default::default()
        };
        let mut traces = reader.traces(filter)?;
        let mut conversation = Self::default();
        loop {
            let page = traces.next_page(reader)?;
            if page.is_empty() {
                return Ok(conversation);
            }
            if conversation.is_full() {
                conversation.is_cut = true;
                return Ok(conversation);
            }
            for trace in page {
                conversation.add(trace.into());
            }
        }
    }

    fn is_full(&self) -> bool {
        self.calls.len() == MAX_CALLS || self.text_bytes > MAX_TEXT_BYTES
    }

    /// Adds the call under the earlier one that it continues, if there is one.
    pub fn add(&mut self, mut call: Call) {
        if self.is_full() {
            self.is_cut = true;
            return;
        }
        let hashes = prefix_hashes(&call.messages);
        let shown = |field: &str| call.shown.get(field).unwrap_or(&Value::Null);
        let continues = shown("metadata")["continues"].as_str();
        let parent = self.find_parent(&call.messages, &hashes, continues);
        let already_shown = match parent {
            None => 0,
            Some(parent) if parent.is_rewritten => self.earlier[parent.index].message_count,
            Some(parent) => self.earlier[parent.index].message_count + 1,
        };

        self.add_tokens(&call);
        self.earlier.push(EarlierCall {
            id: call.id.clone(),
            model: call.model,
            message_count: call.messages.len(),
            hash: hashes[call.messages.len()],
            reply_hash: hash_of(shown("reply"), 0),
            is_delivered: shown("status") == "complete",
        });
        let new_messages = Value::from(with_answered_calls(&call.messages, already_shown));
        self.text_bytes += new_messages.to_string().len();
        let parent_index = parent.map(|parent| parent.index);
        let rewrites_reply = parent.is_some_and(|parent| parent.is_rewritten);
        call.shown.insert("id".into(), call.id.into());
        call.shown.insert("parent".into(), parent_index.into());
        call.shown
            .insert("rewrites_reply".into(), rewrites_reply.into());
        call.shown.insert("messages".into(), new_messages);
        self.calls.push(call.shown.into());
    }

    /// Finds the longest earlier call whose messages, followed by a reply, start `messages`.
    /// Among equals, the call with the id `continues` wins, and then one that gave that reply.
    fn find_parent(
        &self,
        messages: &[Value],
        hashes: &[u64],
        continues: Option<&str>,
    ) -> Option<Parent> {
        let is_followed = |call: &EarlierCall| {
            let next = messages.get(call.message_count);
            call.is_delivered
                && next.is_some_and(|next| next["role"] == "assistant")
                && hashes[call.message_count] == call.hash
        };
        let followed = self.earlier.iter().filter(|call| is_followed(call));
        let message_count = followed.map(|call| call.message_count).max()?;
        let sent_reply = &messages[message_count];
        let sent_hash = hash_of(sent_reply, 0);
        let sent_reasoning = reasoning_of(sent_reply);

        let mut best: Option<Parent> = None;
        for (index, call) in self.earlier.iter().enumerate() {
            if call.message_count != message_count || !is_followed(call) {
                continue;
            }
            // The model was given that call's own tokens, whatever the agent made of them.
            let is_continued = Some(call.id.as_str()) == continues;
            // Most agents drop the reasoning, which is no rewriting.
            let keeps_reasoning = sent_reasoning.is_empty()
                || sent_reasoning == reasoning_of(&self.calls[index]["reply"]);
            let is_same = is_continued || (call.reply_hash == sent_hash && keeps_reasoning);
            if is_same || best.is_none_or(|best| best.is_rewritten) {
                best = Some(Parent {
                    index,
                    is_rewritten: !is_same,
                });
            }
            if is_continued {
                break;
            }
        }
        best
    }

    fn add_tokens(&mut self, call: &Call) {
        if call.reply_ids.is_empty() {
            return;
        }
        let tokens: usize = self.rows.iter().map(|row| row.tokens.len()).sum();
        if tokens > MAX_TOKENS {
            self.is_cut = true;
            return;
        }
        merge_call(
            &mut self.rows,
            self.calls.len(),
            &call.prompt_ids,
            &call.reply_ids,
        );
    }

    pub(super) fn describe(self, vocabularies: &Vocabularies) -> Value {
        let mut rows = Vec::new();
        for row in self.rows {
            let first_call = row.replies.first().map(|reply| &self.earlier[reply.call]);
            let vocabulary = first_call.and_then(|call| vocabularies(&call.model));
            let pieces = vocabulary.map(|vocabulary| vocabulary.pieces(&row.tokens));
            rows.push(json!({"pieces": pieces, "ids": row.tokens, "replies": row.replies}));
        }
        json!({"calls": self.calls, "rows": rows, "is_cut": self.is_cut})
    }
}
