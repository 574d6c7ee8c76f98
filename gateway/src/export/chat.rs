//! Turns recorded calls into conversations, in the form that supervised trainers read.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::rewards::{Rewards, SessionRewards};
use crate::chat::conversation::{Conversation, Message, Role};
use crate::dialect::tools_of;
use crate::store::{self, Reader, TraceFilter};
use crate::trace::{History, Trace};
use crate::wire::json::lossy;

const SESSIONS_AT_ONCE: usize = 500;
/// The reasons for which a reply ends before the model has ended it.
const CUT_OFF: [&str; 4] = ["length", "content_filter", "abort", "error"];

/// Which conversations are wanted.
#[derive(Default)]
pub struct ChatSelection {
    /// If this is empty, all sessions are read.
    pub sessions: Vec<String>,
    /// Only calls that were stored since this Unix time.
    pub since: Option<f64>,
    /// Only conversations that have at least this reward.
    pub min_reward: Option<f64>,
}

/// One conversation: a call that no later one goes on from, with its reply.
#[derive(Serialize)]
pub struct ChatRow {
    /// One of the assistant's that is not to be learned has a `weight` of 0.
    pub messages: Vec<Value>,
    /// Its tools, as Chat Completions has them.
    pub tools: Vec<Value>,
    /// Its trajectory's reward, if it has one.
    pub reward: Option<f64>,
    /// The session that it took place in.
    pub session_uid: String,
    /// The variables that its calls gave the chat template.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub chat_template_kwargs: Map<String, Value>,
}

/// What became of a database's conversations.
#[derive(Debug, Default)]
pub struct ChatCounts {
    kept: usize,
    unscored: usize,
    below_reward: usize,
    /// Their replies were all cut off, or they were no chat calls.
    unusable: usize,
}

impl std::fmt::Display for ChatCounts {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} conversations", self.kept)?;
        let left_out = [
            (self.below_reward, "have a lower reward"),
            (self.unscored, "have no reward"),
            (self.unusable, "have no whole chat reply"),
        ];
        for (count, why) in left_out {
            if count > 0 {
                write!(formatter, "; {count} more {why}")?;
            }
        }
        Ok(())
    }
}

/// Gives `sink` each conversation of a database. In a run's folder, it takes the rewards from the
/// run's logs, and leaves out the validation between steps.
pub fn conversations(
    database: &Path,
    selection: &ChatSelection,
    sink: &mut dyn FnMut(ChatRow) -> Result<()>,
) -> Result<ChatCounts> {
    ensure!(
        selection.min_reward.is_none_or(f64::is_finite),
        "--min-reward must be a number"
    );
    let rewards = Rewards::beside(database)?;
    let mut counts = ChatCounts::default();
    store::inspect(database, |reader| {
        for_each_session(reader, &selection.sessions, |uid| {
            let Some(scores) = rewards.of_session(reader, uid)? else {
                return Ok(());
            };
            let mut session = Session::read(reader, uid, selection.since, &scores)?;
            counts.unusable += session.other_calls;
            for leaf in std::mem::take(&mut session.leaves).into_iter().flatten() {
                match (selection.min_reward, leaf.row.reward) {
                    (Some(_), None) => counts.unscored += 1,
                    (Some(least), Some(reward)) if reward < least => counts.below_reward += 1,
                    _ => match session.finish(leaf) {
                        Some(row) => {
                            counts.kept += 1;
                            sink(row)?;
                        }
                        None => counts.unusable += 1,
                    },
                }
            }
            Ok(())
        })
    })?;
    Ok(counts)
}

fn for_each_session(
    reader: Reader,
    named: &[String],
    mut visit: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    for uid in named {
        ensure!(
            reader.session_row(uid)?.is_some(),
            "there is no session {uid:?}"
        );
        visit(uid)?;
    }
    let mut after = 0;
    while named.is_empty() {
        let page = reader.sessions_after(after, None, SESSIONS_AT_ONCE)?;
        let Some(last) = page.last() else { break };
        after = last.row;
        page.iter()
            .try_for_each(|session| visit(&session.session_uid))?;
    }
    Ok(())
}

/// A conversation that no call has gone on from yet.
struct Leaf {
    row: ChatRow,
    /// The hash of the conversation after each message.
    histories: Vec<History>,
}

#[derive(Default)]
struct Session {
    /// One that a later call has gone on from is `None`.
    leaves: Vec<Option<Leaf>>,
    leaves_by_history: HashMap<History, Vec<usize>>,
    /// The reasoning of each reply that the model wrote to its end. Many clients do not send it back.
    whole_replies: HashMap<History, String>,
    /// The replies that an earlier row teaches already.
    taught: HashSet<History>,
    other_calls: usize,
}

impl Session {
    fn read(
        reader: Reader,
        uid: &str,
        since: Option<f64>,
        rewards: &SessionRewards,
    ) -> Result<Self> {
        let mut session = Self::default();
        let mut cursor = reader.traces(TraceFilter {
            sessions: Some(vec![uid.into()]),
            since,
            ..TraceFilter::default()
        })?;
        loop {
            let page = cursor.next_page(reader)?;
            if page.is_empty() {
                ensure!(
                    cursor.damaged_sessions().is_empty(),
                    "the session {uid:?} is damaged"
                );
                return Ok(session);
            }
            for trace in page {
                let reward = rewards.of(&trace);
                session.add(trace, reward);
            }
        }
    }

    fn add(&mut self, trace: Trace, reward: Option<f64>) {
        let Value::Array(mut messages) = lossy(trace.messages.get().as_bytes()) else {
            self.other_calls += 1;
            return;
        };
        if messages.is_empty() || !trace.response_message.is_object() {
            self.other_calls += 1;
            return;
        }
        messages.push(trace.response_message);
        let request = lossy(trace.raw_request.get().as_bytes());
        // Only a call that the gateway rendered has the variables that were in effect.
        let variables = trace.metadata.get("chat_template_kwargs");
        let variables = variables.unwrap_or(&request["chat_template_kwargs"]);
        let mut conversation = Conversation {
            tools: tools_of(&request),
            template_variables: variables.as_object().cloned().unwrap_or_default(),
            // A message that we could not render, such as a picture, is still told from others.
            messages: messages
                .iter()
                .map(|it| {
                    Message::parse(it).unwrap_or_else(|_| Message::new(Role::User, it.to_string()))
                })
                .collect(),
            ..Conversation::default()
        };
        let opens_turn = request["continue_final_message"] == false
            || request["add_generation_prompt"] == true
            || trace.metadata.contains_key("steered_by");
        if !opens_turn && let Some(whole) = self.join_prefill(&mut conversation) {
            messages.truncate(messages.len() - 2);
            messages.push(whole);
        }
        let histories = History::start(0, &conversation).along(&conversation.messages);
        let (Some((own, earlier)), Some(reply)) =
            (histories.split_last(), conversation.messages.last())
        else {
            return;
        };

        for history in earlier {
            for index in self.leaves_by_history.remove(history).unwrap_or_default() {
                self.leaves[index] = None;
            }
        }
        if !CUT_OFF.contains(&trace.finish_reason.as_deref().unwrap_or_default()) {
            self.whole_replies.insert(*own, reply.reasoning.clone());
        }
        self.leaves_by_history
            .entry(*own)
            .or_default()
            .push(self.leaves.len());
        let row = ChatRow {
            messages,
            tools: conversation.tools,
            reward,
            session_uid: trace.session_uid,
            chat_template_kwargs: conversation.template_variables,
        };
        self.leaves.push(Some(Leaf { row, histories }));
    }

    /// Makes one message of the last two, and returns it, if the reply went on from a prefill.
    fn join_prefill(&self, conversation: &mut Conversation) -> Option<Value> {
        let (reply, sent) = conversation.messages.split_last()?;
        let prefill = sent.last()?;
        if prefill.role != Role::Assistant || !prefill.tool_calls.is_empty() {
            return None;
        }
        let history = History::start(0, conversation).along(sent).pop()?;
        if self.whole_replies.contains_key(&history) {
            return None;
        }

        let mut whole = reply.clone();
        whole.content.insert_str(0, &prefill.content);
        whole.reasoning.insert_str(0, &prefill.reasoning);
        conversation.messages.truncate(sent.len() - 1);
        conversation.messages.push(whole.clone());
        Some(write(whole, true))
    }

    /// Returns the row with its messages in one form, unless it has nothing to teach.
    fn finish(&mut self, leaf: Leaf) -> Option<ChatRow> {
        let mut row = leaf.row;
        let last = row.messages.len() - 1;
        let mut teaches = false;
        for (index, history) in leaf.histories.iter().enumerate() {
            let Ok(mut message) = Message::parse(&row.messages[index]) else {
                continue;
            };
            let reasoning = self.whole_replies.get(history);
            if message.reasoning.is_empty() {
                message.reasoning = reasoning.cloned().unwrap_or_default();
            }
            let is_taught = reasoning.is_some() && (self.taught.insert(*history) || index == last);
            teaches |= is_taught;
            row.messages[index] = write(message, is_taught);
        }
        teaches.then_some(row)
    }
}

/// Arguments are written as objects, as chat templates take them.
fn write(message: Message, is_taught: bool) -> Value {
    let mut written = json!({"role": message.role.name(), "content": message.content});
    if !message.reasoning.is_empty() {
        written["reasoning_content"] = message.reasoning.into();
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.into_iter().map(|call| {
            json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
        });
        written["tool_calls"] = calls.collect();
    }
    for (name, label) in message.labels {
        written[name] = label;
    }
    if message.role == Role::Assistant && !is_taught {
        written["weight"] = 0.into();
    }
    written
}
