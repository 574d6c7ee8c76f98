//! Makes a sequence of each trajectory, and divides the sequences among the optimizer steps.

use rllm_gateway::internal::MergedRow;

use crate::backend::{GrammarSpan, Row, Target};
use crate::config::Aggregation;
use crate::episode::Trajectory;
use crate::rollout::Rollout;
use crate::update::WeightedSequence;

/// The sequences of one optimizer step.
pub(super) type Minibatch = Vec<WeightedSequence>;

struct TaskSequences {
    row: usize,
    sequences: Vec<WeightedSequence>,
}

/// Takes the rollouts' rows into at most `most` minibatches. No task is split between two.
pub(super) fn split(rollouts: &mut [Rollout], most: usize) -> Vec<Minibatch> {
    let tasks = sequences_by_task(rollouts);
    let task_count = tasks.len();
    let count = most.min(task_count);

    let mut minibatches = Vec::new();
    minibatches.resize_with(count, Minibatch::new);
    for (index, task) in tasks.into_iter().enumerate() {
        minibatches[index * count / task_count].extend(task.sequences);
    }
    minibatches
}

/// Returns the tasks that have something to train on, in the order of their first rollouts.
fn sequences_by_task(rollouts: &mut [Rollout]) -> Vec<TaskSequences> {
    let mut tasks: Vec<TaskSequences> = Vec::new();
    for rollout in rollouts {
        let rows = std::mem::take(&mut rollout.rows);
        let trajectories = rollout.episode.trajectories.iter().zip(rows);
        let sequences = trajectories.filter_map(|(trajectory, rows)| to_sequence(trajectory, rows));
        match tasks.iter_mut().find(|task| task.row == rollout.row) {
            Some(task) => task.sequences.extend(sequences),
            None => tasks.push(TaskSequences {
                row: rollout.row,
                sequences: sequences.collect(),
            }),
        }
    }
    tasks.retain(|task| !task.sequences.is_empty());
    tasks
}

/// Steps without an advantage stay as context. If no step has one, there is no sequence.
fn to_sequence(trajectory: &Trajectory, merged_rows: Vec<MergedRow>) -> Option<WeightedSequence> {
    let mut rows = Vec::new();
    for merged in merged_rows {
        let mut row = Row::new(merged.tokens, Vec::new());
        for reply in &merged.replies {
            let step = &trajectory.steps[reply.call];
            let Some(advantage) = &step.advantage else {
                continue;
            };
            for (index, logprob) in step.logprobs.iter().enumerate() {
                let weight = advantage.of_token(index) as f32;
                row.targets
                    .push(Target::new(reply.start + index, *logprob, weight));
            }
            if let Some(grammar) = &step.grammar {
                let positions = reply.start..reply.start + reply.length;
                row.grammars
                    .push(GrammarSpan::new(positions, grammar.clone()));
            }
        }
        if !row.targets.is_empty() {
            rows.push(row);
        }
    }
    (!rows.is_empty()).then_some(WeightedSequence { rows })
}

/// Divides the weights, so that the backend's sum of token losses is the mean that `mode` names.
pub(super) fn normalize(minibatch: &mut [WeightedSequence], mode: Aggregation) {
    let sequences = minibatch.len();
    let tokens: usize = minibatch.iter().map(WeightedSequence::target_count).sum();
    for sequence in minibatch {
        let divisor = match mode {
            Aggregation::TokenMean => tokens,
            Aggregation::SeqMeanTokenSum => sequences,
            Aggregation::SeqMeanTokenMean => sequences * sequence.target_count(),
        };
        sequence.scale(1.0 / divisor as f64);
    }
}
