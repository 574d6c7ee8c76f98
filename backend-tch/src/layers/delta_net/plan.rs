//! Says which packed token follows which, for the layers that carry a state from token to token.

use anyhow::{Context, Result};
use tch::Tensor;

use super::DeltaNetShape;
use super::chunks::{Chunks, Origin, Segment};
use crate::placement::Placement;

/// The convolution's inputs are rows of one tensor: first those that each initial state holds,
/// oldest first, and then the tokens of the pass.
pub(crate) struct RecurrencePlan {
    /// The row that lies one token before each token, then the row two before it, and so on.
    pub(super) earlier_inputs: Vec<Tensor>,
    /// These cover all tokens in training, and in sampling those that are prefilled.
    pub(super) chunks: Option<Chunks>,
    /// Training has none. It starts from one empty state, and keeps no state.
    pub(super) carry: Option<Carry>,
}

/// How a sampling pass reads and writes the cache of states.
pub(super) struct Carry {
    /// The state that each sequence starts from, `[sequences]`.
    pub sources: Tensor,
    /// Where each sequence's last state goes, `[sequences]`.
    pub targets: Tensor,
    /// The rows that those states hold, `[sequences * (conv_width - 1)]`.
    pub last_inputs: Tensor,
}

/// The next tokens of a sequence that is being sampled.
pub(crate) struct Continuation {
    pub tokens: usize,
    /// The index in the cache of the state before them.
    pub source: usize,
    /// The index in the cache for the state after them.
    pub target: usize,
}

impl RecurrencePlan {
    /// Plans for tokens that are the nodes of a tree, in depth-first order.
    pub fn of_tree(
        parents: &[Option<usize>],
        shape: DeltaNetShape,
        placement: Placement,
    ) -> Result<Self> {
        let mut rows = Rows::new(1, shape);
        let mut children = vec![0; parents.len()];
        for parent in parents {
            match *parent {
                Some(parent) => {
                    rows.push_after_token(parent);
                    children[parent] += 1;
                }
                None => rows.push_after_state(0),
            }
        }

        let mut segments: Vec<Segment> = Vec::new();
        let mut segment_of_node = Vec::new();
        for (node, parent) in parents.iter().enumerate() {
            // In depth-first order, an only child comes right after its parent.
            let is_only_child = parent.is_some_and(|parent| children[parent] == 1);
            if is_only_child && let Some(segment) = segments.last_mut() {
                segment.tokens.end += 1;
            } else {
                let origin = match *parent {
                    Some(parent) => Origin::After(segment_of_node[parent]),
                    None => Origin::Initial(0),
                };
                segments.push(Segment {
                    tokens: node..node + 1,
                    origin,
                });
            }
            segment_of_node.push(segments.len() - 1);
        }
        Ok(Self {
            earlier_inputs: rows.earlier_inputs(placement)?,
            chunks: Some(Chunks::new(&segments, 1, placement)?),
            carry: None,
        })
    }

    /// Plans for sequences that go on from cached states. Those with one token come last.
    pub fn of_sequences(
        sequences: &[Continuation],
        shape: DeltaNetShape,
        placement: Placement,
    ) -> Result<Self> {
        let mut rows = Rows::new(sequences.len(), shape);
        let mut last_inputs = Vec::new();
        let mut prefills = Vec::new();
        let mut first = 0;
        for (index, sequence) in sequences.iter().enumerate() {
            let tokens = first..first + sequence.tokens;
            first = tokens.end;
            rows.push_after_state(index);
            for previous in tokens.start..tokens.end - 1 {
                rows.push_after_token(previous);
            }
            last_inputs.extend(rows.last_inputs());
            if sequence.tokens > 1 {
                let origin = Origin::Initial(index);
                prefills.push(Segment { tokens, origin });
            }
        }

        let chunks = match prefills.len() {
            0 => None,
            count => Some(Chunks::new(&prefills, count, placement)?),
        };
        let carry = Carry {
            sources: placement.indices(sequences.iter().map(|sequence| sequence.source))?,
            targets: placement.indices(sequences.iter().map(|sequence| sequence.target))?,
            last_inputs: placement.indices(last_inputs)?,
        };
        Ok(Self {
            earlier_inputs: rows.earlier_inputs(placement)?,
            chunks,
            carry: Some(carry),
        })
    }

    /// Returns the chunks of a training pass.
    pub(super) fn all_chunks(&self) -> Result<&Chunks> {
        let chunks = self.chunks.as_ref().filter(|_| self.carry.is_none());
        chunks.context("a sampling pass has no cache of states")
    }
}

/// The rows of the convolution's inputs.
struct Rows {
    /// How many rows a state holds.
    in_a_state: usize,
    first_token: usize,
    /// The row before each row. That of a state's oldest row is never asked for.
    previous: Vec<usize>,
}

impl Rows {
    fn new(states: usize, shape: DeltaNetShape) -> Self {
        let in_a_state = shape.conv_width as usize - 1;
        let first_token = states * in_a_state;
        Self {
            in_a_state,
            first_token,
            previous: (0..first_token).map(|row| row.saturating_sub(1)).collect(),
        }
    }

    fn push_after_state(&mut self, state: usize) {
        self.previous.push((state + 1) * self.in_a_state - 1);
    }

    fn push_after_token(&mut self, token: usize) {
        self.previous.push(self.first_token + token);
    }

    /// Lists the rows of the state after the newest token, oldest first.
    fn last_inputs(&self) -> Vec<usize> {
        let mut rows = vec![self.previous.len() - 1; self.in_a_state];
        for place in (1..self.in_a_state).rev() {
            rows[place - 1] = self.previous[rows[place]];
        }
        rows
    }

    fn earlier_inputs(&self, placement: Placement) -> Result<Vec<Tensor>> {
        let mut rows: Vec<usize> = (self.first_token..self.previous.len()).collect();
        let mut by_distance = Vec::new();
        for _ in 0..self.in_a_state {
            for row in &mut rows {
                *row = self.previous[*row];
            }
            by_distance.push(placement.indices(rows.iter().copied())?);
        }
        Ok(by_distance)
    }
}
