//! Measures how fast this CPU multiplies matrices, and counts the arithmetic of an update.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tch::{Device, Kind, Tensor};

use crate::layers::Linear;
use crate::models::ModelConfig;
use crate::native::cpu::has_bf16_instructions;
use crate::placement::Placement;
use crate::random_model::settings;

const ROWS: i64 = 256;
const WIDTH: i64 = 1536;

/// Returns the best rate of a product of 256 rows in f32, in operations a second.
pub fn f32_matrix_rate() -> Result<f64> {
    matrix_rate(Kind::Float, Duration::from_secs(1))
}

fn matrix_rate(kind: Kind, duration: Duration) -> Result<f64> {
    // This runs on a thread that ends and takes its OpenMP workers along.
    let measured = std::thread::scope(|scope| scope.spawn(|| measure(kind, duration)).join());
    measured.map_err(|_| anyhow!("the matrix rate could not be measured"))?
}

/// Takes the better of our own layer and of oneDNN's, each with its operands laid out beforehand.
fn measure(kind: Kind, duration: Duration) -> Result<f64> {
    let input = Tensor::f_rand([ROWS, WIDTH], (kind, Device::Cpu))?;
    let weight = Tensor::f_rand([WIDTH, WIDTH], (kind, Device::Cpu))?;
    let mut layer = Linear {
        weight: weight.shallow_clone(),
        bias: None,
        lora: None,
        packed: None,
    };
    layer.freeze(kind)?;
    let mut seconds = shortest(duration / 2, || layer.forward(&input))?;
    if tch::utils::has_mkldnn() {
        let input = input.f_to_mkldnn(None)?;
        let weight = weight.f_to_mkldnn(None)?;
        let multiply = || Ok(input.f_mkldnn_linear(&weight, None::<Tensor>)?);
        seconds = seconds.min(shortest(duration / 2, multiply)?);
    }
    Ok((2 * ROWS * WIDTH * WIDTH) as f64 / seconds)
}

/// Repeats `work` for that long, and returns the seconds of its fastest run.
fn shortest(duration: Duration, work: impl Fn() -> Result<Tensor>) -> Result<f64> {
    let first_start = Instant::now();
    let mut fastest = Duration::MAX;
    while fastest == Duration::MAX || first_start.elapsed() < duration {
        let started = Instant::now();
        let _product = work()?;
        fastest = fastest.min(started.elapsed());
    }
    Ok(fastest.as_secs_f64())
}

/// Says what bf16 would gain, if the run is in f32 on a CPU that has bf16 instructions.
pub(crate) async fn suggest_bf16(placement: Placement) -> Result<()> {
    if placement.device != Device::Cpu || placement.kind != Kind::Float || !has_bf16_instructions()
    {
        return Ok(());
    }
    let measure_gain = || {
        let duration = Duration::from_millis(150);
        anyhow::Ok(matrix_rate(Kind::BFloat16, duration)? / matrix_rate(Kind::Float, duration)?)
    };
    let gain = tokio::task::spawn_blocking(measure_gain).await??;
    tracing::info!(
        "with `local.dtype=bf16`, this CPU multiplies matrices {gain:.1} times as fast as in f32, \
         and the model takes half the memory; its logprobs are then less exact"
    );
    Ok(())
}

/// Groups of episodes that share their first prompt, and are all of one length.
pub struct UpdateSize {
    /// The number of groups.
    pub groups: usize,
    /// The number of episodes in a group.
    pub group_size: usize,
    /// The tokens that a group's episodes have in common.
    pub shared_tokens: usize,
    /// The tokens that are computed for one episode, with the shared ones.
    pub tokens: usize,
    /// The tokens of one episode that have a loss.
    pub targets: usize,
    /// Without a rank, all weights are trained.
    pub lora_rank: Option<usize>,
}

/// Counts the operations that an update of a model of that shape needs, with no token computed twice.
pub fn update_operations(shape: &str, size: &UpdateSize) -> Result<f64> {
    let model = ModelConfig::parse(&settings(shape)?)?;
    // A weight costs 2 forward, 2 for its input's gradient, and 2 for its own if it is trained.
    let per_weight = if size.lora_rank.is_some() { 4 } else { 6 };
    let mut per_token = 0;
    for linear in (0..model.layers).flat_map(|layer| model.linears(layer)) {
        per_token += per_weight * (linear.inputs * linear.outputs) as usize;
        per_token += 6 * size.lora_rank.unwrap_or(0) * (linear.inputs + linear.outputs) as usize;
    }
    if let Some(shape) = model.delta_net() {
        // A token meets each memory in three products forward, and in six backward.
        let memory = (shape.key_dim * shape.value_width()) as usize;
        per_token += 18 * memory * model.recurrent_layers();
    }
    // A query and a key meet in two products forward, and in four backward.
    let per_pair = 12 * model.attention_layers() * (model.heads * model.head_dim) as usize;
    let up_to = |tokens: usize| {
        (per_token * tokens) as f64 + per_pair as f64 * (tokens * tokens / 2) as f64
    };

    let head = (size.targets * per_weight * (model.hidden * model.vocabulary) as usize) as f64;
    let each_episode = up_to(size.tokens) - up_to(size.shared_tokens) + head;
    Ok(size.groups as f64 * (up_to(size.shared_tokens) + size.group_size as f64 * each_episode))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn six_turns_of_smollm2_are_counted_as_by_hand() {
        let size = UpdateSize {
            groups: 1,
            group_size: 4,
            shared_tokens: 256,
            tokens: 1732,
            targets: 192,
            lora_rank: Some(32),
        };
        // The layers have 106,168,320 weights, the adapter 9,768,960, and the head 28,311,552.
        let linear = 6160.0 * (4.0 * 106_168_320.0 + 6.0 * 9_768_960.0);
        let attention = 12.0 * 30.0 * 576.0 * (4.0 * 1732.0 * 1732.0 - 3.0 * 256.0 * 256.0) / 2.0;
        let head = 768.0 * 4.0 * 28_311_552.0;
        assert_eq!(
            update_operations("smollm2-135m", &size).unwrap(),
            linear + attention + head
        );
    }
}
