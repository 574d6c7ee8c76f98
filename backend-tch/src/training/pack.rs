//! Packs rows into trees of tokens, so that a shared prefix is computed once and nothing is
//! padded.

use anyhow::Result;
use rllm_trainer_core::Row;

use crate::layers::{AttentionPlan, RecurrencePlan};
use crate::memory::{Activations, PassSize};
use crate::models::ModelConfig;
use crate::placement::Placement;

/// A pack may grow to this many times the budget, to keep rows with a long shared prefix together.
const MAX_OVERRUN: usize = 16;

/// A micro-batch. Its input tokens are the nodes of a tree, listed in depth-first order.
#[derive(Default)]
pub(crate) struct Pack {
    pub tokens: Vec<u32>,
    /// Each node's position in the rows that pass through it.
    pub positions: Vec<usize>,
    parents: Vec<Option<usize>>,
    /// The lengths of all paths from a root to a leaf, added up.
    keys: usize,
    /// The number of those paths.
    branches: usize,
    /// These are sorted by node.
    pub(super) targets: Vec<PackedTarget>,
}

pub(super) struct PackedTarget {
    /// The node whose output predicts `token`.
    pub node: usize,
    pub token: u32,
    /// The index of the target's row in the batch.
    pub row: usize,
    /// The index of the target in that row's targets.
    pub index: usize,
}

/// A row, in the order of its tokens. No earlier row shares more with it than the one just before.
struct SortedRow<'a> {
    index: usize,
    tokens: &'a [u32],
    /// The number of tokens that it has in common with the row before it.
    shared: usize,
}

impl SortedRow<'_> {
    /// What it adds to a pack that has the row before it.
    fn growth(&self) -> PassSize {
        PassSize {
            tokens: self.tokens.len() - self.shared,
            keys: self.tokens.len(),
            branches: 1,
        }
    }

    /// Whether most of it would be computed twice if it were parted from the row before it.
    fn is_mostly_shared(&self) -> bool {
        2 * self.shared > self.tokens.len()
    }
}

fn sort(rows: &[Row]) -> Vec<SortedRow<'_>> {
    let mut order: Vec<usize> = (0..rows.len()).collect();
    order.sort_by_cached_key(|index| input_tokens(&rows[*index]));

    let mut sorted = Vec::new();
    let mut previous: &[u32] = &[];
    for index in order {
        let tokens = input_tokens(&rows[index]);
        if !tokens.is_empty() {
            let pairs = previous.iter().zip(tokens);
            let shared = pairs
                .take_while(|(earlier, token)| earlier == token)
                .count();
            sorted.push(SortedRow {
                index,
                tokens,
                shared,
            });
            previous = tokens;
        }
    }
    sorted
}

/// Splits rows into packs of about `budget` nodes, and lists the largest first. A row is never cut.
///
/// Rows that are mostly the same stay together for as long as a pass that recomputes `fits` in
/// memory. Other rows share a pack only if it need not recompute.
pub(crate) fn split(
    rows: &[Row],
    budget: usize,
    fits: impl Fn(PassSize, Activations) -> bool,
) -> Vec<Pack> {
    let mut packs = Vec::new();
    let mut pack = Pack::default();
    // These are the nodes of the previous row.
    let mut path: Vec<usize> = Vec::new();
    for family in sort(rows).chunk_by(|_, row| row.is_mostly_shared()) {
        for (place, row) in family.iter().enumerate() {
            let has_room = if place == 0 {
                let size = family
                    .iter()
                    .fold(pack.size(), |size, row| size + row.growth());
                size.tokens <= budget && fits(size, Activations::Kept)
            } else {
                let size = pack.size() + row.growth();
                size.tokens <= budget.saturating_mul(MAX_OVERRUN)
                    && fits(size, Activations::Recomputed)
            };
            path.truncate(row.shared);
            if !has_room && row.growth().tokens > 0 && !pack.tokens.is_empty() {
                packs.push(std::mem::take(&mut pack));
                path.clear();
            }
            pack.extend_path(&mut path, row.tokens);
            pack.add_targets(&rows[row.index], row.index, &path);
        }
    }
    if !pack.tokens.is_empty() {
        packs.push(pack);
    }

    // If memory is going to run out, it then does so before any work is spent.
    packs.sort_by_key(|pack| std::cmp::Reverse(pack.tokens.len()));
    for pack in &mut packs {
        pack.targets.sort_by_key(|target| target.node);
    }
    packs
}

/// The tokens before a row's last target, which are all that its logprobs depend on.
fn input_tokens(row: &Row) -> &[u32] {
    let last_target = row.targets.iter().map(|target| target.position).max();
    &row.tokens[..last_target.unwrap_or(0)]
}

impl Pack {
    /// Adds nodes to the end of `path` until it spells all of `tokens`.
    fn extend_path(&mut self, path: &mut Vec<usize>, tokens: &[u32]) {
        let starts_a_branch = path.last().is_none_or(|node| node + 1 < self.tokens.len());
        self.keys += tokens.len() - if starts_a_branch { 0 } else { path.len() };
        self.branches += usize::from(starts_a_branch);
        for (position, token) in tokens.iter().enumerate().skip(path.len()) {
            self.parents.push(path.last().copied());
            path.push(self.tokens.len());
            self.tokens.push(*token);
            self.positions.push(position);
        }
    }

    fn add_targets(&mut self, row: &Row, row_index: usize, path: &[usize]) {
        for (index, target) in row.targets.iter().enumerate() {
            self.targets.push(PackedTarget {
                node: path[target.position - 1],
                token: target.token.unwrap_or(row.tokens[target.position]),
                row: row_index,
                index,
            });
        }
    }

    /// The length of the longest row, up to and including its last target.
    pub fn longest_row(&self) -> usize {
        self.positions
            .iter()
            .max()
            .map_or(0, |last_input| last_input + 2)
    }

    pub fn size(&self) -> PassSize {
        PassSize {
            tokens: self.tokens.len(),
            keys: self.keys,
            branches: self.branches,
        }
    }

    /// Whether all its rows lie on one path, so that no split could make it smaller.
    pub fn is_one_path(&self) -> bool {
        self.longest_row() == self.tokens.len() + 1
    }

    /// Plans attention in which each node sees itself and its ancestors.
    pub fn attention(&self, placement: Placement) -> Result<AttentionPlan> {
        let mut attention = AttentionPlan::new(placement);
        let ends = self.subtree_ends();
        let largest = attention.largest_tree();
        let nodes: Vec<usize> = (0..self.tokens.len()).collect();
        // A branch is a run of nodes in which each is the child of the one before.
        let mut branches = nodes
            .chunk_by(|previous, node| self.parents[*node] == Some(*previous))
            .peekable();
        while let Some(branch) = branches.next() {
            let first = branch[0];
            let mut queries = branch.len();
            while let Some(next) = branches.next_if(|next| queries + next.len() <= largest) {
                queries += next.len();
            }

            // In depth-first order, all that a run of nodes sees outside itself are the ancestors
            // of its first node.
            let mut keys: Vec<usize> = self.path_to_root(self.parents[first]).collect();
            keys.reverse();
            keys.extend(first..first + queries);
            let seen_until = keys.iter().map(|key| queries.min(ends[*key] - first));
            attention.push_tree(queries, &keys, seen_until.collect())?;
        }
        Ok(attention)
    }

    /// Plans recurrent layers, if the model has any. Each node goes on from its parent's state.
    pub fn recurrence(
        &self,
        model: &ModelConfig,
        placement: Placement,
    ) -> Result<Option<RecurrencePlan>> {
        match model.delta_net() {
            Some(shape) => Ok(Some(RecurrencePlan::of_tree(
                &self.parents,
                shape,
                placement,
            )?)),
            None => Ok(None),
        }
    }

    /// Returns, for each node, the first later one that does not descend from it. In depth-first
    /// order, a node is seen by exactly those from itself up to there.
    fn subtree_ends(&self) -> Vec<usize> {
        let mut ends: Vec<usize> = (1..=self.tokens.len()).collect();
        for (node, parent) in self.parents.iter().enumerate().rev() {
            if let Some(parent) = *parent {
                ends[parent] = ends[parent].max(ends[node]);
            }
        }
        ends
    }

    fn path_to_root(&self, node: Option<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(node, |node| self.parents[*node])
    }
}

#[cfg(test)]
mod tests {
    use rllm_trainer_core::Target;

    use super::*;

    fn row(tokens: impl IntoIterator<Item = u32>) -> Row {
        let tokens = Vec::from_iter(tokens);
        Row::new(
            tokens.clone(),
            vec![Target::new(tokens.len() - 1, 0.0, 1.0)],
        )
    }

    fn sizes(rows: &[Row], budget: usize) -> Vec<usize> {
        split(rows, budget, |_, _| true)
            .iter()
            .map(|pack| pack.tokens.len())
            .collect()
    }

    #[test]
    fn a_shared_prompt_is_packed_once_even_past_the_budget() {
        let group = Vec::from_iter((0..8).map(|reply| row((0..100).chain([200 + reply; 5]))));
        assert_eq!(sizes(&group, 512), [100 + 8 * 4]);
        assert_eq!(sizes(&group, 64), [100 + 8 * 4]);
        assert_eq!(split(&group, 512, |_, _| true)[0].size().keys, 8 * 104);
    }

    #[test]
    fn a_long_row_among_short_ones_gets_a_pack_of_its_own() {
        let rows = Vec::from_iter((0..9).map(|id| row(vec![id; if id == 4 { 8001 } else { 101 }])));
        assert_eq!(sizes(&rows, 512), [8000, 400, 400]);
    }

    #[test]
    fn memory_parts_groups_before_it_parts_a_groups_rows() {
        let reply = |group: u32, reply: u32| row([group; 100].into_iter().chain([reply; 11]));
        let rows = Vec::from_iter((0..16).map(|index| reply(index / 4, 10 + index)));
        let sizes = |kept: usize, recomputed: usize| {
            let fits = |size: PassSize, activations| match activations {
                Activations::Kept => size.tokens <= kept,
                Activations::Recomputed => size.tokens <= recomputed,
            };
            Vec::from_iter(
                split(&rows, 4096, fits)
                    .iter()
                    .map(|pack| pack.tokens.len()),
            )
        };
        assert_eq!(sizes(400, 9999), [280, 280]);
        assert_eq!(sizes(50, 9999), [140; 4]);
        assert_eq!(sizes(50, 125), [120; 8]);
    }
}
