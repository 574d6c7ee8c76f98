//! Gathers what a check sees in its rollouts and their traces.

use std::collections::BTreeMap;
use std::time::Duration;

use rllm_gateway::{Trace, TraceStatus};
use serde::Deserialize;

use crate::metrics::Metrics;
use crate::prompts::Prompts;
use crate::rollout::{Calls, Rollout};

/// Everything that a check has seen so far.
#[derive(Default)]
pub(super) struct Evidence {
    pub rollouts: Vec<Rollout>,
    pub rollout_time: Duration,
    /// How many groups have rewards that differ.
    pub varied_groups: usize,
    /// The metrics of the rehearsed update.
    pub update: Metrics,
    /// It is `None` if no update was rehearsed.
    pub update_time: Option<Duration>,
    pub sessions_with_calls: usize,
    /// How many replies reached the agent whole.
    pub replies: usize,
    /// The replies that were cut off.
    pub cuts: Vec<Cut>,
    /// Counts the replies that were sampled under a constraint, by what the gateway says of it.
    constraints: BTreeMap<String, usize>,
    pub sampled_tokens: usize,
    /// How many calls sent an earlier reply back.
    pub later_turns: usize,
    /// The message of the first call that failed.
    pub call_error: Option<String>,
    /// Counts the replies that cannot be trained on, by the reason.
    untrainable: BTreeMap<String, usize>,
    /// Counts the later turns that do not continue an earlier call's ids, by where and why.
    breaks: BTreeMap<String, usize>,
}

/// A reply that was cut off.
pub(super) struct Cut {
    pub tokens: usize,
    /// The limit that the agent's own request set.
    pub asked_limit: Option<usize>,
}

/// The names that a reply's limit has in the dialects.
#[derive(Default, Deserialize)]
struct Limits {
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    max_output_tokens: Option<usize>,
}

impl Cut {
    fn of(trace: &Trace) -> Self {
        let asked: Limits = serde_json::from_str(trace.raw_request.get()).unwrap_or_default();
        let limits = [
            asked.max_tokens,
            asked.max_completion_tokens,
            asked.max_output_tokens,
        ];
        Self {
            tokens: trace.token_counts.completion,
            asked_limit: limits.into_iter().flatten().min(),
        }
    }
}

/// A fault that was seen, perhaps for several causes.
pub(super) struct Fault<'a> {
    pub commonest_cause: &'a str,
    /// How often it was seen, for any cause.
    pub count: usize,
}

impl Evidence {
    /// Adds the calls of one session.
    pub fn add_calls(&mut self, Calls { traces, prompts }: &Calls) {
        if !traces.is_empty() {
            self.sessions_with_calls += 1;
        }
        if self.call_error.is_none() {
            self.call_error = traces
                .iter()
                .find_map(Trace::error)
                .map(|error| error.message);
        }

        let mut delivered = Vec::new();
        for trace in traces {
            if trace.status == TraceStatus::Complete {
                self.add_reply(trace, &delivered, prompts);
                delivered.push(trace);
            }
        }
    }

    fn add_reply(&mut self, trace: &Trace, earlier: &[&Trace], prompts: &Prompts) {
        self.replies += 1;
        self.sampled_tokens += trace.token_counts.completion;
        if trace.finish_reason.as_deref() == Some("length") {
            self.cuts.push(Cut::of(trace));
        }
        if trace.is_constrained() && trace.grammar().is_none() {
            let reason = trace.untrainable().unwrap_or_default();
            *self.constraints.entry(reason.into()).or_default() += 1;
        } else if let Some(reason) = trace.untrainable() {
            *self.untrainable.entry(reason.into()).or_default() += 1;
            return;
        }
        self.add_turn(trace, earlier, prompts);
    }

    /// Counts a call that follows up on an earlier one, and notes if it does not continue its ids.
    fn add_turn(&mut self, trace: &Trace, earlier: &[&Trace], prompts: &Prompts) {
        let mut same_agent = earlier.to_vec();
        same_agent.retain(|other| other.agent == trace.agent);
        let Some(first) = same_agent.first() else {
            return;
        };
        // A first prompt may hold worked examples, whose assistant messages are no turns.
        if assistant_messages(trace, prompts) <= assistant_messages(first, prompts) {
            return;
        }
        self.later_turns += 1;

        let prompt_ids = prompts.prompt_ids(&trace.trace_id);
        let mut latest_first = same_agent.iter().rev();
        let is_unbroken = trace.branch().is_none()
            && latest_first.any(|other| continues(&prompt_ids, other, prompts));
        if !is_unbroken {
            let previous = same_agent.last().unwrap_or(first);
            let cause = explain_break(trace, previous, prompts);
            *self.breaks.entry(cause).or_default() += 1;
        }
    }

    /// Describes the replies that cannot be trained on, if there are any.
    pub fn token_fault(&self) -> Option<Fault<'_>> {
        fault(&self.untrainable)
    }

    /// Describes the replies that were sampled under a constraint, if there are any.
    pub fn constraint_fault(&self) -> Option<Fault<'_>> {
        fault(&self.constraints)
    }

    /// Describes the later turns that do not continue their ids, if there are any.
    pub fn prefix_fault(&self) -> Option<Fault<'_>> {
        fault(&self.breaks)
    }

    /// Tells whether more rollouts could still give something to learn from.
    pub fn is_worth_going_on(&self) -> bool {
        self.replies > 0 && self.token_fault().is_none() && self.has_rewards()
    }

    pub fn has_rewards(&self) -> bool {
        self.rewards().next().is_some()
    }

    pub fn rewards(&self) -> impl Iterator<Item = f64> {
        self.rollouts
            .iter()
            .filter_map(|rollout| rollout.episode.reward)
    }
}

fn fault(counts: &BTreeMap<String, usize>) -> Option<Fault<'_>> {
    let (commonest_cause, _) = counts.iter().max_by_key(|(_, count)| **count)?;
    Some(Fault {
        commonest_cause,
        count: counts.values().sum(),
    })
}

fn assistant_messages(trace: &Trace, prompts: &Prompts) -> usize {
    let messages = prompts.input(&trace.trace_id);
    messages
        .iter()
        .filter(|message| message["role"] == "assistant")
        .count()
}

/// Tells whether a prompt begins with the prompt and the reply of `earlier`.
fn continues(prompt_ids: &[u32], earlier: &Trace, prompts: &Prompts) -> bool {
    let start = prompts.prompt_length(&earlier.trace_id);
    let after_prompt = prompt_ids.get(start..).unwrap_or_default();
    after_prompt.starts_with(&earlier.completion_token_ids)
        && prompt_ids.starts_with(&prompts.prompt_ids(&earlier.trace_id))
}

/// Says where and why the prompt of `trace` left the conversation of the call before it.
fn explain_break(trace: &Trace, previous: &Trace, prompts: &Prompts) -> String {
    if let Some(branch) = trace.branch() {
        return format!("at message {}: {}", branch.message, branch.reason);
    }
    let mut pairs = std::iter::zip(
        prompts.input(&previous.trace_id),
        prompts.input(&trace.trace_id),
    );
    match pairs.position(|(sent, sent_again)| sent != sent_again) {
        Some(index) => format!("at message {index}: the agent changed it after sending it"),
        None => {
            "at the last reply: its text was changed, or was tokenized again into other ids".into()
        }
    }
}
