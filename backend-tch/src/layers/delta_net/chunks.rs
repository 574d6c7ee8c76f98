//! Cuts the tokens of a pass into chunks, and sorts those into levels. A chunk starts from the
//! memory of a chunk one level up, so all chunks of a level are computed together.
//!
//! A prompt of 100 tokens with replies of 10 and 70 has the levels [64], [36], [10, 64] and [6].

use std::ops::Range;

use anyhow::Result;
use tch::Tensor;

use crate::placement::Placement;

/// The most tokens in a chunk. The work within one grows with the square of this.
pub(crate) const LONGEST_CHUNK: usize = 64;
/// Chunks are padded to one width, so a pass with many short segments takes a smaller one.
const WIDTHS: [usize; 3] = [16, 32, LONGEST_CHUNK];
/// Passing a memory on costs about as much as this many of a chunk's tokens.
const COST_OF_A_CHUNK: usize = 32;

/// Tokens that follow each other, and from which nothing branches off before the last.
pub(super) struct Segment {
    pub tokens: Range<usize>,
    pub origin: Origin,
}

/// Where a segment gets its first memory.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    /// It is at this index of the initial memories.
    Initial(usize),
    /// It is the last one of the earlier segment with this index.
    After(usize),
}

/// A chunk has `width` cells, which hold its tokens and then padding. Chunks are numbered level by
/// level.
pub(super) struct Chunks {
    pub width: i64,
    pub levels: Vec<Level>,
    /// `[chunks * width]`. Padding repeats its chunk's last token.
    pub token_of_cell: Tensor,
    /// This is 1 for a token and 0 for padding, `[chunks, 1, width, 1]`.
    pub is_token: Tensor,
    /// `[tokens]`
    pub cell_of_token: Tensor,
    /// The last chunk of each segment, `[segments]`.
    pub last_chunks: Tensor,
}

pub(super) struct Level {
    pub chunks: i64,
    /// For each chunk, the index of its memory among those of the level before. This is `None` if
    /// each of those is continued once, and in order.
    pub parents: Option<Tensor>,
}

struct Chunk {
    tokens: Range<usize>,
    parent: usize,
}

/// Where a chunk gets its memory: the chunk goes into `level`, and the memory is at `parent` in the
/// level before.
#[derive(Clone, Copy)]
struct Start {
    level: usize,
    parent: usize,
}

impl Chunks {
    /// The segments cover the first tokens of the pass, in order, and none is empty. `initial` is
    /// the number of initial memories.
    pub fn new(segments: &[Segment], initial: usize, placement: Placement) -> Result<Self> {
        let width = cheapest_width(segments);
        let mut by_level: Vec<Vec<Chunk>> = Vec::new();
        let mut ends: Vec<Start> = Vec::new();
        for segment in segments {
            let start = match segment.origin {
                Origin::Initial(parent) => Start { level: 0, parent },
                Origin::After(earlier) => ends[earlier],
            };
            ends.push(cut(segment, start, width, &mut by_level));
        }

        let tokens = segments.last().map_or(0, |last| last.tokens.end);
        let mut cell_of_token = vec![0; tokens];
        let mut token_of_cell = Vec::new();
        let mut is_token: Vec<f32> = Vec::new();
        for chunk in by_level.iter().flatten() {
            for token in chunk.tokens.clone() {
                cell_of_token[token] = token_of_cell.len();
                token_of_cell.push(token);
                is_token.push(1.0);
            }
            let padded = token_of_cell.len().next_multiple_of(width);
            token_of_cell.resize(padded, chunk.tokens.end - 1);
            is_token.resize(padded, 0.0);
        }
        let last_tokens = segments.iter().map(|segment| segment.tokens.end - 1);
        let last_chunks = placement.indices(last_tokens.map(|last| cell_of_token[last] / width))?;

        let width = width as i64;
        Ok(Self {
            width,
            levels: upload_levels(&by_level, initial, placement)?,
            token_of_cell: placement.indices(token_of_cell)?,
            is_token: placement.upload(&is_token)?.f_view([-1, 1, width, 1])?,
            cell_of_token: placement.indices(cell_of_token)?,
            last_chunks,
        })
    }
}

fn cheapest_width(segments: &[Segment]) -> usize {
    let cost = |width: &usize| {
        let lengths = segments.iter().map(|segment| segment.tokens.len());
        let chunks: usize = lengths.map(|length| length.div_ceil(*width)).sum();
        chunks * (width + COST_OF_A_CHUNK)
    };
    WIDTHS.into_iter().min_by_key(cost).unwrap_or(LONGEST_CHUNK)
}

/// Adds a segment's chunks to their levels, and returns the start of whatever follows it.
fn cut(segment: &Segment, mut start: Start, width: usize, levels: &mut Vec<Vec<Chunk>>) -> Start {
    for first in segment.tokens.clone().step_by(width) {
        if levels.len() == start.level {
            levels.push(Vec::new());
        }
        let level = &mut levels[start.level];
        level.push(Chunk {
            tokens: first..segment.tokens.end.min(first + width),
            parent: start.parent,
        });
        start = Start {
            level: start.level + 1,
            parent: level.len() - 1,
        };
    }
    start
}

fn upload_levels(
    by_level: &[Vec<Chunk>],
    initial: usize,
    placement: Placement,
) -> Result<Vec<Level>> {
    let mut levels = Vec::new();
    let mut memories = initial;
    for chunks in by_level {
        let parents = chunks.iter().map(|chunk| chunk.parent);
        let parents = if parents.clone().eq(0..memories) {
            None
        } else {
            Some(placement.indices(parents)?)
        };
        levels.push(Level {
            chunks: chunks.len() as i64,
            parents,
        });
        memories = chunks.len();
    }
    Ok(levels)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn level_sizes(segments: &[Segment]) -> Vec<i64> {
        let chunks = Chunks::new(segments, 1, Placement::PLAIN_CPU).unwrap();
        chunks.levels.iter().map(|level| level.chunks).collect()
    }

    #[test]
    fn a_long_row_takes_one_level_for_each_64_tokens() {
        let row = Segment {
            tokens: 0..32_000,
            origin: Origin::Initial(0),
        };
        assert_eq!(level_sizes(&[row]), [1; 500]);
    }

    #[test]
    fn the_replies_to_one_prompt_advance_side_by_side() {
        let mut segments = vec![Segment {
            tokens: 0..100,
            origin: Origin::Initial(0),
        }];
        for reply in 1..=8 {
            segments.push(Segment {
                tokens: 100 * reply..100 * (reply + 1),
                origin: Origin::After(0),
            });
        }
        assert_eq!(level_sizes(&segments), [1, 1, 8, 8]);
    }
}
