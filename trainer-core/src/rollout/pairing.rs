//! Finds the call that a listed step stands for, by its content, where it has no reply's id.
//!
//! Position would mispair calls that ran at the same time.

use std::collections::HashMap;

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::episode::Step;
use crate::prompts::Prompts;

/// The calls of one session, as steps are paired with them.
pub(super) struct Pairing<'a> {
    /// Each call as it was recorded.
    calls: Vec<&'a Step>,
    is_taken: Vec<bool>,
    by_reply: HashMap<&'a str, Vec<usize>>,
    /// A hash of each message that a call sent, for the calls that have been compared.
    sent: HashMap<usize, Vec<u64>>,
    prompts: &'a Prompts,
}

impl<'a> Pairing<'a> {
    pub fn new(calls: Vec<&'a Step>, prompts: &'a Prompts) -> Self {
        let mut by_reply: HashMap<&str, Vec<usize>> = HashMap::new();
        for (index, call) in calls.iter().enumerate() {
            by_reply
                .entry(reply_text(&call.output).unwrap_or_default())
                .or_default()
                .push(index);
        }
        Self {
            is_taken: vec![false; calls.len()],
            calls,
            by_reply,
            sent: HashMap::new(),
            prompts,
        }
    }

    pub fn take(&mut self, call: usize) {
        self.is_taken[call] = true;
    }

    /// Takes the free call with the step's reply. Among several, or if the agent has changed the
    /// reply, the step's messages decide. Calls that agree in both are as good as each other.
    pub fn take_by_content(&mut self, step: &Step) -> Option<usize> {
        let same_reply = reply_text(&step.output).and_then(|text| self.by_reply.get(text));
        let has_reply = same_reply.is_some();
        let mut candidates = same_reply
            .cloned()
            .unwrap_or_else(|| (0..self.calls.len()).collect());
        candidates.retain(|call| !self.is_taken[*call]);

        let listed: Vec<u64> = step
            .input
            .as_array()
            .into_iter()
            .flatten()
            .map(hash_message)
            .collect();
        let mut best = None;
        let mut is_tied = false;
        for call in candidates {
            let likeness = self.likeness(call, &listed);
            if !has_reply && likeness.shared == 0 {
                continue;
            }
            match best {
                Some((_, highest)) if likeness <= highest => is_tied |= likeness == highest,
                _ => {
                    best = Some((call, likeness));
                    is_tied = false;
                }
            }
        }
        // Calls with one prompt and different replies cannot be told apart by the prompt.
        let (call, _) = best.filter(|_| has_reply || !is_tied)?;
        self.is_taken[call] = true;
        Some(call)
    }

    fn likeness(&mut self, call: usize, listed: &[u64]) -> Likeness {
        if listed.is_empty() {
            return Likeness::default();
        }
        let sent = self.sent.entry(call).or_insert_with(|| {
            let messages = self.prompts.input(&self.calls[call].id);
            messages.iter().map(hash_message).collect()
        });
        let pairs = sent.iter().rev().zip(listed.iter().rev());
        Likeness {
            shared: pairs.take_while(|(sent, listed)| sent == listed).count(),
            is_whole: sent == listed,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Likeness {
    /// How many messages both end with.
    shared: usize,
    is_whole: bool,
}

/// The text of a reply, which is given as that or as a message.
fn reply_text(output: &Value) -> Option<&str> {
    match output {
        Value::String(text) => Some(text.trim()),
        Value::Object(message) => Some(
            message
                .get("content")
                .and_then(Value::as_str)
                .unwrap_or_default()
                .trim(),
        ),
        _ => None,
    }
}

fn hash_message(message: &Value) -> u64 {
    xxh3_64(format!("{}{}", message["role"], message["content"]).as_bytes())
}
