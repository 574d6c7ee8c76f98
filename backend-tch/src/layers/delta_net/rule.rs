//! The gated delta rule, for one token and for chunks of tokens. All tensors are in f32.
//!
//! Each head has a memory `M`, `[key_dim, value_dim]`. A token lets it decay, corrects what it
//! recalls for the token's key, and then reads it:
//!
//! ```text
//! M      = decay * M
//! write  = strength * (value - key M)
//! M      = M + transpose(key) write
//! output = query M
//! ```

use anyhow::Result;
use tch::Tensor;

use super::chunks::Chunks;

/// A decay stops at about 1e-13, which no sum can tell from 0. The products of smaller ones would
/// be subnormal, and slow on a CPU.
const LOWEST_LOG_DECAY: f64 = -30.0;

/// The first two axes of each tensor are `[tokens, heads]`.
pub(super) struct RuleInputs {
    /// The last axis is `key_dim`.
    pub queries: Tensor,
    /// The last axis is `key_dim`.
    pub keys: Tensor,
    /// The last axis is `value_dim`.
    pub values: Tensor,
    /// The last axis has one element.
    pub strengths: Tensor,
    /// The last axis has one element.
    pub log_decays: Tensor,
}

impl RuleInputs {
    fn map(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self {
            queries: change(&self.queries)?,
            keys: change(&self.keys)?,
            values: change(&self.values)?,
            strengths: change(&self.strengths)?,
            log_decays: change(&self.log_decays)?,
        })
    }
}

/// Advances sampled sequences, and updates their `memories` in place. Those of `chunks` come first,
/// and each of the others has one token. Returns `[tokens, heads, value_dim]`.
pub(super) fn advance(
    inputs: &RuleInputs,
    chunks: Option<&Chunks>,
    memories: &Tensor,
) -> Result<Tensor> {
    let Some(chunks) = chunks else {
        return one_token(inputs, memories.shallow_clone());
    };
    let prefills = chunks.last_chunks.size()[0];
    let decodes = memories.size()[0] - prefills;

    let mut prefilled = memories.f_narrow(0, 0, prefills)?;
    let scan = in_chunks(inputs, chunks, &prefilled)?;
    let after_each_chunk = Tensor::f_cat(&scan.memories, 0)?;
    prefilled.f_copy_(&after_each_chunk.f_index_select(0, &chunks.last_chunks)?)?;
    if decodes == 0 {
        return Ok(scan.outputs);
    }

    let last_tokens = inputs.map(|tensor| Ok(tensor.f_narrow(0, -decodes, decodes)?))?;
    let decoded = one_token(&last_tokens, memories.f_narrow(0, prefills, decodes)?)?;
    Ok(Tensor::f_cat(&[scan.outputs, decoded], 0)?)
}

/// Applies one token to each of the memories, `[tokens, heads, key_dim, value_dim]`, in place.
fn one_token(inputs: &RuleInputs, mut memories: Tensor) -> Result<Tensor> {
    let token = inputs.map(|tensor| Ok(tensor.f_unsqueeze(2)?))?;
    let _ = memories.f_mul_(&decay(&token.log_decays)?)?;
    let recalled = token.keys.f_matmul(&memories)?;
    let writes = token.values.f_sub(&recalled)?.f_mul(&token.strengths)?;
    let _ = memories.f_addcmul_(&transpose(&token.keys)?, &writes)?;
    Ok(token.queries.f_matmul(&memories)?.f_squeeze_dim(2)?)
}

pub(super) struct Scan {
    /// `[tokens, heads, value_dim]`
    pub outputs: Tensor,
    /// For each level, the memories after its chunks.
    memories: Vec<Tensor>,
}

/// Applies the rule to the tokens of `chunks`, which start from the `initial` memories.
///
/// What does not depend on a memory is computed for all chunks at once. Only five matrix products
/// for each level must wait for the level before.
pub(super) fn in_chunks(inputs: &RuleInputs, chunks: &Chunks, initial: &Tensor) -> Result<Scan> {
    let sizes: Vec<i64> = chunks.levels.iter().map(|level| level.chunks).collect();
    let by_level = Prepared::new(inputs, chunks)?.split(&sizes)?;

    let mut outputs = Vec::new();
    let mut memories: Vec<Tensor> = Vec::new();
    for (level, prepared) in chunks.levels.iter().zip(by_level) {
        let previous = memories.last().unwrap_or(initial);
        let memory = match &level.parents {
            Some(parents) => previous.f_index_select(0, parents)?,
            None => previous.shallow_clone(),
        };
        let recalled = prepared.reading_keys.f_matmul(&memory)?;
        let writes = prepared
            .mixing
            .f_matmul(&prepared.values.f_sub(&recalled)?)?;
        let from_memory = prepared.queries.f_matmul(&memory)?;
        outputs.push(from_memory.f_add(&prepared.attention.f_matmul(&writes)?)?);
        let written = transpose(&prepared.writing_keys)?.f_matmul(&writes)?;
        memories.push(written.f_addcmul(&memory, &prepared.whole_decay)?);
    }

    // `[chunks * width, heads, value_dim]`
    let cells = Tensor::f_cat(&outputs, 0)?
        .f_transpose(1, 2)?
        .f_flatten(0, 1)?;
    Ok(Scan {
        outputs: cells.f_index_select(0, &chunks.cell_of_token)?,
        memories,
    })
}

/// What chunks need beside the memory at their start. The first two axes are `[chunks, heads]`.
struct Prepared {
    /// Each is scaled by the decay since the chunk's start, `[width, key_dim]`.
    queries: Tensor,
    /// These are scaled in the same way, `[width, key_dim]`.
    reading_keys: Tensor,
    /// Each is scaled by the decay until the chunk's end, `[width, key_dim]`.
    writing_keys: Tensor,
    /// `[width, value_dim]`
    values: Tensor,
    /// Turns the errors of the first memory into the tokens' writes, `[width, width]`.
    mixing: Tensor,
    /// How much of each write each query reads, `[width, width]`.
    attention: Tensor,
    /// The decay from the chunk's start to its end, `[1, 1]`.
    whole_decay: Tensor,
}

impl Prepared {
    fn new(inputs: &RuleInputs, chunks: &Chunks) -> Result<Self> {
        let width = chunks.width;
        // The axes become `[chunks, heads, width, ..]`.
        let cells = inputs.map(|tensor| {
            let cells = tensor.f_index_select(0, &chunks.token_of_cell)?;
            Ok(cells
                .f_unflatten(0, [-1, width])?
                .f_transpose(1, 2)?
                .f_contiguous()?)
        })?;
        // Padding neither writes nor lets the memory decay.
        let strengths = cells.strengths.f_mul(&chunks.is_token)?;
        let log_decays = cells.log_decays.f_mul(&chunks.is_token)?;

        let since_start = decay(&log_decays.f_cumsum(2, None)?)?;
        // Row `i` and column `j` hold the decay of token `j`'s write by the time of token `i`. Each
        // has its own sum, since a difference of two long sums would lose digits.
        let terms = log_decays
            .f_expand([-1, -1, -1, width], false)?
            .f_tril(-1)?;
        let between = decay(&terms.f_cumsum(2, None)?)?.f_tril(0)?;
        let until_end = transpose(&between.f_narrow(2, width - 1, 1)?)?;

        // A token also recalls the earlier writes of its chunk. That makes the writes the solution
        // of a triangular system with ones on its diagonal.
        let keys_across = transpose(&cells.keys)?;
        let overlaps = cells.keys.f_matmul(&keys_across)?.f_mul(&between)?;
        let system = overlaps.f_mul(&strengths)?;
        let diagonal = strengths.f_squeeze_dim(3)?.f_diag_embed(0, 2, 3)?;
        let mixing = system.f_linalg_solve_triangular(&diagonal, false, true, true)?;

        Ok(Self {
            attention: cells.queries.f_matmul(&keys_across)?.f_mul(&between)?,
            queries: cells.queries.f_mul(&since_start)?,
            reading_keys: cells.keys.f_mul(&since_start)?,
            writing_keys: cells.keys.f_mul(&until_end)?,
            values: cells.values,
            mixing,
            whole_decay: since_start.f_narrow(2, width - 1, 1)?,
        })
    }

    /// Splits the chunks into runs of these sizes. Unlike slices, the parts of a split share one
    /// backward step, whose cost does not grow with their number.
    fn split(&self, sizes: &[i64]) -> Result<Vec<Self>> {
        let split = |tensor: &Tensor| tensor.f_split_with_sizes(sizes, 0);
        let queries = split(&self.queries)?;
        let reading_keys = split(&self.reading_keys)?;
        let writing_keys = split(&self.writing_keys)?;
        let values = split(&self.values)?;
        let mixing = split(&self.mixing)?;
        let attention = split(&self.attention)?;
        let whole_decay = split(&self.whole_decay)?;

        let mut parts = Vec::new();
        for index in 0..sizes.len() {
            parts.push(Self {
                queries: queries[index].shallow_clone(),
                reading_keys: reading_keys[index].shallow_clone(),
                writing_keys: writing_keys[index].shallow_clone(),
                values: values[index].shallow_clone(),
                mixing: mixing[index].shallow_clone(),
                attention: attention[index].shallow_clone(),
                whole_decay: whole_decay[index].shallow_clone(),
            });
        }
        Ok(parts)
    }
}

fn decay(logarithm: &Tensor) -> Result<Tensor> {
    Ok(logarithm.f_clamp_min(LOWEST_LOG_DECAY)?.f_exp()?)
}

fn transpose(matrices: &Tensor) -> Result<Tensor> {
    Ok(matrices.f_transpose(-1, -2)?)
}
