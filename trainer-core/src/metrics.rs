//! Holds a step's metrics, and computes those that come from its episodes.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::episode::{Episode, TerminationReason};

/// One line of `metrics.jsonl`.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Metrics(Map<String, Value>);

impl Metrics {
    /// Returns the metric called `name`, such as `reward/mean`, if it was measured.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name)?.as_f64()
    }

    /// Iterates over every metric that was measured.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0
            .iter()
            .filter_map(|(name, value)| Some((name.as_str(), value.as_f64()?)))
    }

    pub(crate) fn for_step(step: usize) -> Self {
        Self(Map::from_iter([("step".into(), step.into())]))
    }

    pub(crate) fn set(&mut self, name: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(name.into(), value.into());
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.0.shift_remove(name);
    }

    /// Removes what a run without rewards would show only as zeros.
    pub(crate) fn remove_rewards(&mut self) {
        self.0.retain(|name, _| {
            let name = name.trim_start_matches("val/");
            !["reward", "accuracy", "pass@"]
                .iter()
                .any(|it| name.starts_with(it))
        });
    }

    pub(crate) fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    /// Adds the metrics of a step's episodes. A failed one counts as wrong, and has no reward.
    pub(crate) fn add_episodes(&mut self, episodes: &[&Episode]) {
        let scored = || episodes.iter().filter(|episode| episode.reward.is_some());
        let rewards = scored().filter_map(|episode| episode.reward);
        let correctness = episodes.iter().map(|episode| f64::from(episode.is_correct));
        let without_calls = scored().filter(|episode| !episode.has_calls());
        let cut_off = Some(TerminationReason::MaxResponseLengthExceeded);
        let truncated = scored().filter(|episode| episode.termination_reason == cut_off);
        self.set("reward/mean", mean(rewards));
        self.set("accuracy", mean(correctness));
        self.set("episodes/total", episodes.len());
        self.set("episodes/without_calls", without_calls.count());
        self.set("episodes/truncated", truncated.count());

        let trajectories = scored().flat_map(|episode| &episode.trajectories);
        let steps = || {
            trajectories
                .clone()
                .flat_map(|trajectory| &trajectory.steps)
        };
        let lengths = || steps().map(|step| step.response_ids.len());
        let constrained = steps().filter(|step| step.grammar.is_some() || step.logprobs.is_empty());
        let constrained_tokens: usize = constrained.map(|step| step.response_ids.len()).sum();
        let branched = steps().filter(|step| step.metadata.contains_key("branch"));
        let mean_length = mean(lengths().map(|length| length as f64));
        self.set("calls/total", steps().count());
        self.set("tokens/sampled", lengths().sum::<usize>());
        self.set("tokens/constrained", constrained_tokens);
        self.set("calls/branched", branched.count());
        self.set("response_length/mean", mean_length);

        // A sampled token's surprise is an unbiased estimate of the entropy in its place.
        let logprobs = steps().flat_map(|step| &step.logprobs);
        self.set(
            "entropy",
            mean(logprobs.map(|logprob| -f64::from(*logprob))),
        );
        self.add_named_means("", episodes);
    }

    /// Adds the mean of each signal and, where there are several roles, of each role's reward.
    pub(crate) fn add_named_means(&mut self, prefix: &str, episodes: &[&Episode]) {
        let mut signals = BTreeMap::<_, Vec<f64>>::new();
        let mut roles = BTreeMap::<_, Vec<f64>>::new();
        for episode in episodes.iter().filter(|episode| episode.reward.is_some()) {
            for (name, value) in &episode.metrics {
                signals.entry(name).or_default().push(*value);
            }
            for trajectory in &episode.trajectories {
                let rewards = roles.entry(&trajectory.name).or_default();
                rewards.extend(trajectory.reward);
            }
        }

        for (name, values) in signals {
            self.set(format!("{prefix}signal/{name}"), mean(values));
        }
        if roles.len() > 1 {
            for (name, rewards) in roles {
                self.set(format!("{prefix}reward/{name}/mean"), mean(rewards));
            }
        }
    }
}

impl Episode {
    pub(crate) fn has_calls(&self) -> bool {
        self.trajectories
            .iter()
            .any(|trajectory| !trajectory.steps.is_empty())
    }
}

/// Returns the mean, or `None` if there are no values.
pub(crate) fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut count = 0.0;
    let mut sum = 0.0;
    for value in values {
        count += 1.0;
        sum += value;
    }
    (count > 0.0).then(|| sum / count)
}
