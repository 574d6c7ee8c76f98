//! From rows to datums and chunks, and from their results back to logprobs.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use rllm_trainer_core::config::ServerKind;
use rllm_trainer_core::{Logprobs, Loss, Row, Target};

use crate::wire::{Datum, Pass, Scores, Tensor};

/// An upper bound on a ratio that none reaches.
const UNCLIPPED: f64 = 1e9;

/// A loss as the protocol names it.
pub(super) struct LossSpec {
    pub name: &'static str,
    pub config: BTreeMap<String, f64>,
}

/// The most that one request may hold.
pub(super) struct ChunkLimits {
    pub datums: usize,
    pub bytes: usize,
}

/// Converts a row, as far as its last target. `scale` gets the datum's length, and returns a factor
/// for its advantages.
pub(super) fn datum(row: &Row, scale: impl Fn(usize) -> f32) -> Result<Datum> {
    let length = datum_length(row);
    let follows_a_token = |target: &Target| target.position > 0 && target.token.is_none();
    ensure!(
        length < row.tokens.len() && row.targets.iter().all(follows_a_token),
        "a target is outside its row"
    );

    // Each input has the shape [length], and its entry `i` is about the row's token `i + 1`.
    let mut logprobs = vec![0.0; length];
    let mut advantages = vec![0.0; length];
    for target in &row.targets {
        logprobs[target.position - 1] = target.logprob;
        advantages[target.position - 1] = target.advantage * scale(length);
    }
    let target_tokens = Tensor::integers(&row.tokens[1..=length]);
    let inputs = BTreeMap::from([
        ("target_tokens".into(), target_tokens),
        ("logprobs".into(), Tensor::floats(logprobs)),
        ("advantages".into(), Tensor::floats(advantages)),
    ]);
    Ok(Datum {
        tokens: row.tokens[..length].to_vec(),
        inputs,
    })
}

/// verl finds a datum's reply by its logprobs and advantages, and fails the whole pass if all are
/// 0. Without an advantage a token's logprob has no part in the loss, so it can be changed.
pub(super) fn mark_reply(datum: &mut Datum) {
    let is_all_zero = |name: &str| datum.inputs[name].values.iter().all(|value| *value == 0.0);
    if is_all_zero("logprobs")
        && is_all_zero("advantages")
        && let Some(logprobs) = datum.inputs.get_mut("logprobs")
        && let Some(last) = logprobs.values.last_mut()
    {
        *last = -1.0;
    }
}

/// The one loss whose datums have `weights`, and neither `logprobs` nor `advantages`.
pub(super) const CROSS_ENTROPY: &str = "cross_entropy";

pub(super) fn advantages_as_weights(datum: &mut Datum) {
    datum.inputs.remove("logprobs");
    if let Some(weights) = datum.inputs.remove("advantages") {
        datum.inputs.insert("weights".into(), weights);
    }
}

/// A datum holds the tokens that come before the row's last target.
fn datum_length(row: &Row) -> usize {
    let positions = row.targets.iter().map(|target| target.position);
    positions.max().unwrap_or(0)
}

/// With its ratio held at 1, CISPO is the cross-entropy, weighted by the advantages.
pub(super) fn cross_entropy_as_cispo() -> LossSpec {
    clipped("cispo", 1.0, 1.0)
}

pub(super) fn loss(loss: Loss, server: ServerKind) -> Result<LossSpec> {
    match loss {
        // verl caps this loss's ratio at 2. An unclipped CISPO has the same gradient without the
        // cap.
        Loss::ImportanceSampling if server == ServerKind::Verl => {
            Ok(clipped("cispo", 0.0, UNCLIPPED))
        }
        Loss::ImportanceSampling => Ok(LossSpec {
            name: "importance_sampling",
            config: BTreeMap::new(),
        }),
        Loss::Ppo { low, high } => Ok(clipped("ppo", low, high)),
        Loss::Cispo { low, high } => Ok(clipped("cispo", low, high)),
        // verl sums CISPO as it does the other losses.
        Loss::CrossEntropy if server == ServerKind::Verl => Ok(cross_entropy_as_cispo()),
        Loss::CrossEntropy => Ok(LossSpec {
            name: CROSS_ENTROPY,
            config: BTreeMap::new(),
        }),
        other => bail!("the remote backend has no loss {other:?}"),
    }
}

/// The bounds are always sent, since the servers' defaults differ.
fn clipped(name: &'static str, low: f64, high: f64) -> LossSpec {
    let config = BTreeMap::from([
        ("clip_low_threshold".into(), low),
        ("clip_high_threshold".into(), high),
    ]);
    LossSpec { name, config }
}

/// Cuts a pass, in order, into requests that are within `limits`. A datum is never split.
pub(super) fn chunks(mut pass: Pass, limits: ChunkLimits) -> Vec<Pass> {
    let mut chunks: Vec<Pass> = Vec::new();
    let mut chunk_bytes = 0;
    for datum in std::mem::take(&mut pass.data) {
        let bytes = encoded_bytes(&datum);
        if let Some(chunk) = chunks.last_mut()
            && chunk.data.len() < limits.datums
            && chunk_bytes + bytes <= limits.bytes
        {
            chunk.data.push(datum);
            chunk_bytes += bytes;
        } else {
            chunks.push(Pass {
                data: vec![datum],
                ..pass.clone()
            });
            chunk_bytes = bytes;
        }
    }
    chunks
}

fn encoded_bytes(datum: &Datum) -> usize {
    let mut bytes = 4 * datum.tokens.len();
    for tensor in datum.inputs.values() {
        let element_bytes = if tensor.is_integer { 8 } else { 4 };
        bytes += element_bytes * tensor.values.len();
    }
    bytes
}

/// Picks each row's target logprobs out of `results`, which hold an output for each row that has
/// targets.
pub(super) fn logprobs(rows: &[Row], results: &[Scores]) -> Result<Logprobs> {
    let mut outputs = results.iter().flat_map(|scores| &scores.outputs);
    let mut logprobs = Vec::with_capacity(rows.len());
    for row in rows {
        if row.targets.is_empty() {
            logprobs.push(Vec::new());
            continue;
        }
        let of_each_token = outputs
            .next()
            .and_then(|output| output.get("logprobs"))
            .filter(|tensor| tensor.values.len() == datum_length(row))
            .context("the server did not return a logprob for each token")?;
        let of_target = |target: &Target| of_each_token.values[target.position - 1] as f32;
        logprobs.push(row.targets.iter().map(of_target).collect());
    }
    Ok(logprobs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(length: u32) -> Row {
        Row::new(
            (10..10 + length + 3).collect(),
            vec![Target::new(length as usize, -0.5, 2.0)],
        )
    }

    #[test]
    fn a_datum_is_shifted_by_one_and_ends_at_its_last_target() {
        let datum = datum(&row(2), |length| length as f32).unwrap();
        assert_eq!(datum.tokens, [10, 11]);
        let inputs = ["target_tokens", "logprobs", "advantages"]
            .map(|name| datum.inputs[name].values.clone());
        assert_eq!(inputs, [[11.0, 12.0], [0.0, -0.5], [0.0, 4.0]]);
    }

    #[test]
    fn only_a_datum_of_zeros_gets_its_reply_marked() {
        let marked = |advantage: f32| {
            let row = Row::new(vec![7, 8, 9], vec![Target::new(2, 0.0, advantage)]);
            let mut datum = datum(&row, |_| 1.0).unwrap();
            mark_reply(&mut datum);
            datum.inputs["logprobs"].values.clone()
        };
        assert_eq!(marked(0.0), [0.0, -1.0]);
        assert_eq!(marked(0.5), [0.0, 0.0]);
    }

    #[test]
    fn chunks_follow_both_limits_and_an_oversized_datum_travels_alone() {
        let data = [1, 1, 1, 1, 9, 2, 3]
            .map(|length| datum(&row(length), |_| 1.0).unwrap())
            .into();
        let pass = Pass {
            data,
            loss: "ppo".into(),
            config: BTreeMap::new(),
            forward_only: false,
        };
        let limits = ChunkLimits {
            datums: 3,
            bytes: 100,
        };
        assert_eq!(
            Vec::from_iter(chunks(pass, limits).iter().map(|chunk| chunk.data.len())),
            [3, 1, 1, 2]
        );
    }
}
