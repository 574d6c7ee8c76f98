//! Fills an episode with the calls that the gateway recorded.
//!
//! Calls are placed by id, by content and by name, never by position.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Once};

use anyhow::{Context, Result, bail, ensure};
use rllm_gateway::Trace;
use rllm_gateway::internal::{DEFAULT_TRAJECTORY, RecordedStep};
use serde_json::Value;

use super::pairing::Pairing;
use crate::episode::{Episode, Step, Trajectory};
use crate::prompts::Prompts;

/// A call whose whole reply reached the agent.
pub(super) struct DeliveredCall {
    step: Step,
    response_id: Option<String>,
    /// The trajectory that the call's URL names.
    agent: Option<String>,
}

/// A step that the agent listed in its episode, which stands for one of its calls.
struct DeclaredStep {
    /// The index of the trajectory that listed it.
    trajectory: usize,
    step: Step,
}

impl DeliveredCall {
    pub fn from_trace(
        mut trace: Trace,
        prompts: &Prompts,
        must_be_trainable: bool,
    ) -> Result<Self> {
        if trace.has_generic_tool_format() {
            static NOTICE: Once = Once::new();
            NOTICE.call_once(|| {
                tracing::warn!(
                    "the model's chat template has no form for tool calls, so the agent's tools \
                     are shown in the generic format of docs/replies.md"
                );
            });
        }
        let grammar = trace.grammar().map(Arc::from);
        // A grammar is as long as the tools' schemas, which would swell the logs at every turn.
        trace.metadata.shift_remove("grammar");
        if trace.is_constrained() && grammar.is_none() {
            // Its reply stays in the row as context. Without logprobs it gets no loss.
            trace.logprobs.clear();
        } else if must_be_trainable {
            check_trainable(&trace, prompts)
                .with_context(|| format!("trace {} cannot be trained on", trace.trace_id))?;
        }
        let response_id = trace.response_id.take();
        let agent = trace.agent.take();
        let recorded = RecordedStep::from(trace);
        let step = Step {
            id: recorded.id,
            output: recorded.output,
            metadata: recorded.metadata,
            response_ids: recorded.response_ids,
            logprobs: recorded
                .logprobs
                .iter()
                .map(|logprob| *logprob as f32)
                .collect(),
            grammar,
            weight_version: recorded.weight_version,
            ..Step::default()
        };
        Ok(Self {
            step,
            response_id,
            agent,
        })
    }

    /// An agent may know a call by the id of its trace, or by that of its reply.
    fn ids(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.step.id.as_str()).chain(self.response_id.as_deref())
    }

    /// Copies what the agent may say of a call. Token data comes only from the gateway.
    fn annotate(&mut self, declared: &Step) {
        self.step.metadata.extend(declared.metadata.clone());
        self.step.action = declared.action.clone();
        self.step.reward = declared.reward;
        self.step.advantage = declared.advantage.clone();
    }
}

fn check_trainable(trace: &Trace, prompts: &Prompts) -> Result<()> {
    if let Some(reason) = trace.untrainable() {
        bail!("{reason}");
    }
    ensure!(
        prompts.prompt_length(&trace.trace_id) > 0 && !trace.completion_token_ids.is_empty(),
        "it has no token ids"
    );
    ensure!(
        trace.logprobs.len() == trace.completion_token_ids.len(),
        "its ids and logprobs differ in number"
    );
    ensure!(
        trace.weight_version.is_some(),
        "it does not say which weights sampled it"
    );
    Ok(())
}

/// Puts every call in exactly one of the episode's trajectories.
pub(super) fn enrich(
    episode: &mut Episode,
    mut calls: Vec<DeliveredCall>,
    prompts: &Prompts,
) -> Result<()> {
    share_grammars(&mut calls);
    if episode.answer().is_none() {
        let last_reply = calls
            .last()
            .and_then(|call| call.step.output["content"].as_str());
        let answer = Value::from(last_reply.unwrap_or_default());
        episode.artifacts.insert("answer".into(), answer);
    }
    for trajectory in &mut episode.trajectories {
        if trajectory.name.is_empty() {
            trajectory.name = DEFAULT_TRAJECTORY.into();
        }
    }

    let declared = take_declared_steps(&mut episode.trajectories, &calls, prompts)?;
    place_calls(&mut episode.trajectories, calls, &declared)?;

    if episode.trajectories.is_empty() {
        episode
            .trajectories
            .push(Trajectory::named(DEFAULT_TRAJECTORY));
    }
    for (index, trajectory) in episode.trajectories.iter_mut().enumerate() {
        if trajectory.uid.is_empty() {
            trajectory.uid = format!("{}:{index}", episode.id);
        }
        if let Some(last) = trajectory.steps.last_mut() {
            last.done = true;
        }
    }
    Ok(())
}

/// Keeps one copy of a grammar that many turns were sampled under.
fn share_grammars(calls: &mut [DeliveredCall]) {
    let mut known: HashSet<Arc<str>> = HashSet::new();
    for grammar in calls
        .iter_mut()
        .filter_map(|call| call.step.grammar.as_mut())
    {
        match known.get(grammar) {
            Some(same) => *grammar = Arc::clone(same),
            None => {
                known.insert(Arc::clone(grammar));
            }
        }
    }
}

/// Takes the steps that the agent listed out of its trajectories, and returns them by the place of
/// their calls.
fn take_declared_steps(
    trajectories: &mut [Trajectory],
    calls: &[DeliveredCall],
    prompts: &Prompts,
) -> Result<HashMap<usize, DeclaredStep>> {
    let mut by_id: HashMap<&str, Vec<usize>> = HashMap::new();
    for (place, call) in calls.iter().enumerate() {
        for id in call.ids() {
            by_id.entry(id).or_default().push(place);
        }
    }
    // One role that lists every call leaves no doubt whose they are, whatever its steps show.
    let lists_all = matches!(trajectories, [only] if only.steps.len() == calls.len());

    let mut pairing = Pairing::new(calls.iter().map(|call| &call.step).collect(), prompts);
    let mut declared = HashMap::new();
    let mut without_id = Vec::new();
    for (trajectory, role) in trajectories.iter_mut().enumerate() {
        for step in std::mem::take(&mut role.steps) {
            // The choices of one reply share its id.
            let Some(places) = by_id.get(step.id.as_str()) else {
                without_id.push(DeclaredStep { trajectory, step });
                continue;
            };
            for place in places {
                pairing.take(*place);
                let listed = DeclaredStep {
                    trajectory,
                    step: step.clone(),
                };
                ensure!(
                    declared.insert(*place, listed).is_none(),
                    "two steps have the id {:?}",
                    step.id
                );
            }
        }
    }

    let mut unpaired = Vec::new();
    for listed in without_id {
        match pairing.take_by_content(&listed.step) {
            Some(place) => drop(declared.insert(place, listed)),
            None => unpaired.push(listed),
        }
    }
    let free: Vec<usize> = (0..calls.len())
        .filter(|place| !declared.contains_key(place))
        .collect();
    if let Some(DeclaredStep { step, .. }) = unpaired
        .iter()
        .find(|it| !lists_all || !it.step.id.is_empty())
    {
        bail!(
            "a step's `id` must be the `id` of a reply in its session, and {:?} is not; nor does the step show the text of a reply",
            step.id
        );
    }
    declared.extend(free.into_iter().zip(unpaired));
    Ok(declared)
}

/// A call goes to the trajectory that listed it, or else to the one that its URL names.
fn place_calls(
    trajectories: &mut Vec<Trajectory>,
    calls: Vec<DeliveredCall>,
    declared: &HashMap<usize, DeclaredStep>,
) -> Result<()> {
    // An agent's only trajectory takes its unnamed calls, unless it is plainly one role of several.
    let takes_unnamed_calls = match trajectories.as_slice() {
        [only] => {
            declared.is_empty()
                && calls
                    .iter()
                    .all(|call| call.agent.as_ref() != Some(&only.name))
        }
        _ => false,
    };
    for (place, mut call) in calls.into_iter().enumerate() {
        let index = if let Some(listed) = declared.get(&place) {
            call.annotate(&listed.step);
            listed.trajectory
        } else if takes_unnamed_calls && call.agent.is_none() {
            0
        } else {
            find_or_add(
                trajectories,
                call.agent.as_deref().unwrap_or(DEFAULT_TRAJECTORY),
            )?
        };
        trajectories[index].steps.push(call.step);
    }
    Ok(())
}

/// Returns the index of the trajectory that a name in a URL stands for: the one with that `uid`,
/// else the one with that name, else a new one.
fn find_or_add(trajectories: &mut Vec<Trajectory>, name: &str) -> Result<usize> {
    if let Some(index) = trajectories
        .iter()
        .position(|trajectory| trajectory.uid == name)
    {
        return Ok(index);
    }
    let named: Vec<usize> = (0..trajectories.len())
        .filter(|index| trajectories[*index].name == name)
        .collect();
    match named[..] {
        [index] => Ok(index),
        [] => {
            trajectories.push(Trajectory::named(name));
            Ok(trajectories.len() - 1)
        }
        _ => bail!(
            "several trajectories are called {name:?}, \
             and none lists one of the replies made under that name"
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn trace(id: &str, ids: &[u32], metadata: Value) -> Trace {
        let fields = json!({
            "trace_id": id, "session_uid": "s", "session_id": "s", "choice_index": 0,
            "status": "complete", "model": "m", "messages": [], "prompt_token_ids": [1],
            "response_message": {}, "completion_token_ids": ids, "logprobs": [-1.0],
            "latency_ms": 0, "token_counts": {"prompt": 1, "completion": 1}, "timestamp": 0,
            "metadata": metadata, "raw_request": {}, "weight_version": 0,
        });
        serde_json::from_str(&fields.to_string()).unwrap()
    }

    fn deliver(trace: Trace, must_be_trainable: bool) -> Result<DeliveredCall> {
        let mut traces = [trace];
        let prompts = Prompts::take_from(&mut traces)?;
        let [trace] = traces;
        DeliveredCall::from_trace(trace, &prompts, must_be_trainable)
    }

    #[test]
    fn a_trace_without_ids_stops_training_by_name_and_can_still_be_evaluated() {
        let without_ids = || {
            trace(
                "t",
                &[],
                json!({"untrainable": "the worker returned no token ids"}),
            )
        };
        assert!(
            format!("{:#}", deliver(without_ids(), true).err().unwrap()).contains("no token ids")
        );
        assert!(deliver(without_ids(), false).is_ok());
    }

    #[test]
    fn a_trace_that_names_no_weights_is_not_trained_on() {
        let mut unversioned = trace("t", &[2], json!({}));
        unversioned.weight_version = None;
        let error = deliver(unversioned, true).err().unwrap();
        assert!(format!("{error:#}").contains("which weights"));
    }

    #[test]
    fn a_role_that_lists_its_own_replies_does_not_take_the_others() {
        let mut episode = Episode::default();
        episode.trajectories.push(Trajectory {
            steps: vec![Step::for_reply("b")],
            ..Trajectory::named("judge")
        });
        let calls = ["a", "b"].map(|id| deliver(trace(id, &[2], json!({})), true).unwrap());
        enrich(&mut episode, calls.into(), &Prompts::default()).unwrap();
        let placed = episode.trajectories.iter().map(|role| {
            (
                role.name.as_str(),
                role.steps[0].id.as_str(),
                role.steps.len(),
            )
        });
        assert_eq!(
            Vec::from_iter(placed),
            [("judge", "b", 1), ("agent", "a", 1)]
        );
    }
}
