//! Tests the engine on a tiny random model: what must not change a gradient, and what the sampler
//! and the trainer must agree on.

mod contract;
mod families;
mod fast_paths;

use std::sync::Arc;

use futures::TryStreamExt;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rllm_gateway::{SampleRequest, Sampler};
use rllm_trainer_core::internal::Lora;
use rllm_trainer_core::{Backend, BackendProvider, Batch, Loss, Row, Target, TrainConfig, Weights};
use serde_json::{Value, json};
use tch::Tensor;
use tempfile::TempDir;

use crate::LocalProvider;
use crate::engine::{Engine, WeightsSpec};
use crate::models::ModelConfig;
use crate::tensors;

const VOCABULARY: u32 = 300;

/// Writes a model that is wide enough for its larger matrices to take the oneDNN path.
fn tiny_model() -> TempDir {
    tiny_model_of("qwen3")
}

fn tiny_model_of(family: &str) -> TempDir {
    tiny_model_with(json!({"model_type": family}))
}

/// Writes a model whose `config.json` has these settings, beside or in place of the usual ones.
fn tiny_model_with(settings: Value) -> TempDir {
    let mut config = json!({
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 256,
        "head_dim": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
    });
    for (key, value) in settings.as_object().unwrap() {
        config[key] = value.clone();
    }
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut weights = tensors::Tensors::new();
    for (name, shape) in ModelConfig::parse(&config).unwrap().shapes() {
        let centre = match shape.len() {
            // A memory must last for many tokens, or a wrong one would go unnoticed.
            1 if name.ends_with("A_log") => -5.0,
            1 => 1.0,
            _ => 0.0,
        };
        let count: i64 = shape.iter().product();
        let values: Vec<f32> = (0..count)
            .map(|_| centre + random.random_range(-0.15..0.15f32))
            .collect();
        weights.insert(name, Tensor::from_slice(&values).view(&*shape));
    }

    let folder = tempfile::tempdir().unwrap();
    tensors::save(&folder.path().join("model.safetensors"), &weights).unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let tokenizer = json!({
        "added_tokens": [],
        "model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"},
    });
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    folder
}

fn config(model: &TempDir, settings: &[&str]) -> TrainConfig {
    let base = TrainConfig::builder()
        .set("model.name", model.path())
        .set("local.device", "cpu")
        .set("training.lr", 0.02);
    settings
        .iter()
        .fold(base, |builder, setting| builder.assignment(setting))
        .build()
        .unwrap()
}

/// Makes three groups on a common opening, with short and long branches, and one row that ends
/// inside another.
fn rows() -> Vec<Row> {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    let mut tokens = |count| Vec::from_iter((0..count).map(|_| random.random_range(0..VOCABULARY)));
    let opening = tokens(7);
    let mut rows = Vec::new();
    for (prompt_length, reply_lengths) in [(3, [2, 20, 9]), (150, [1, 110, 30]), (20, [120, 5, 5])]
    {
        let prompt = [opening.clone(), tokens(prompt_length)].concat();
        for length in reply_lengths {
            let whole = [prompt.clone(), tokens(length)].concat();
            rows.push(numbered_row(rows.len(), whole, prompt.len()));
        }
    }
    let shortened = rows[1].tokens[..15].to_vec();
    let prompt_length = rows[1].targets[0].position;
    rows.push(numbered_row(rows.len(), shortened, prompt_length));
    rows
}

/// Makes a row whose reply is trained on, with an advantage that follows from its number.
fn numbered_row(number: usize, tokens: Vec<u32>, prompt_length: usize) -> Row {
    let advantage = 0.01 * (number as f32 - 4.5);
    let targets = (prompt_length..tokens.len())
        .map(|position| Target::new(position, -6.0, advantage))
        .collect();
    Row::new(tokens, targets)
}

/// Returns the whole gradient after `batches`, on weights that were moved off LoRA's zeros.
async fn gradient(config: &TrainConfig, batches: Vec<Vec<Row>>) -> Tensor {
    let source = crate::fetch::fetch(&config.model.name, None).await.unwrap();
    let mut engine = Engine::open(source, config).unwrap();
    let id = 1;
    let spec = WeightsSpec {
        lora: Lora::of_run(config),
        ..WeightsSpec::default()
    };
    engine.load_for_training(id, &spec).unwrap();
    for (index, tensor) in engine.weights[&id].tensors.values().enumerate() {
        let pattern = Tensor::arange(tensor.numel() as i64, (tch::Kind::Float, tch::Device::Cpu))
            + index as f64;
        let _ = tensor
            .detach()
            .f_add_(&(pattern.sin() * 0.02).view_as(tensor))
            .unwrap();
    }

    for rows in batches {
        engine
            .score(
                id,
                &Batch::new(rows, 0.7),
                Some(Loss::ImportanceSampling),
                &Default::default(),
            )
            .unwrap();
    }
    let tensors = engine.weights[&id].tensors.values();
    let gradients: Vec<_> = tensors.map(|tensor| tensor.grad().flatten(0, -1)).collect();
    Tensor::cat(&gradients, 0)
}

#[tokio::test]
async fn splitting_sharing_and_recomputing_leave_the_gradient_unchanged() {
    assert_one_gradient_under_any_budget(&tiny_model(), &[4096, 200, 16, 1]).await;
}

async fn assert_one_gradient_under_any_budget(model: &TempDir, budgets: &[usize]) {
    for rank in ["model.lora_rank=4", "model.lora_rank=null"] {
        let one_by_one = gradient(
            &config(model, &[rank]),
            rows().into_iter().map(|row| vec![row]).collect(),
        )
        .await;
        let size = one_by_one.norm().double_value(&[]);
        assert!(size > 0.01);
        for budget in budgets {
            let budget = format!("local.micro_batch_tokens={budget}");
            let packed = gradient(&config(model, &[rank, &budget]), vec![rows()]).await;
            let error = (&packed - &one_by_one).norm().double_value(&[]) / size;
            println!("{rank}, {budget}: the gradient differs by {error:.1e}");
            assert!(error < 1e-4, "{rank}, {budget}: {error}");
        }
    }
}

#[tokio::test]
async fn running_out_of_memory_part_of_the_way_leaves_the_gradient_unchanged() {
    use crate::engine::scoring::simulated::{FAILURES, MOST_TOKENS};

    let model = tiny_model();
    for rank in ["model.lora_rank=4", "model.lora_rank=null"] {
        let config = config(&model, &[rank]);
        // The first batch fits, and its gradient must survive the second one's failures.
        let batches = || vec![rows()[..1].to_vec(), rows()];
        MOST_TOKENS.set(usize::MAX);
        let expected = gradient(&config, batches()).await;
        MOST_TOKENS.set(270);
        let retried = gradient(&config, batches()).await;
        assert!(FAILURES.take() >= 2);
        let error = ((&retried - &expected).norm() / expected.norm()).double_value(&[]);
        assert!(error < 1e-4, "{rank}: {error}");
    }
}

/// Samples replies to every test row's prompt together, and returns them as rows to score.
async fn sample(sampler: &dyn Sampler, temperature: f64) -> Vec<Row> {
    let mut replies = Vec::new();
    for (seed, row) in rows().into_iter().enumerate() {
        let prompt = row.tokens[..row.targets[0].position].to_vec();
        let mut request = SampleRequest::new(prompt, 12);
        request.seed = seed as u64;
        request.temperature = temperature;
        replies.push(sample_row(sampler, request));
    }
    futures::future::join_all(replies).await
}

async fn sample_row(sampler: &dyn Sampler, request: SampleRequest) -> Row {
    let mut tokens = request.prompt.clone();
    let mut targets = Vec::new();
    let reply: Vec<_> = sampler.sample(request).try_collect().await.unwrap();
    for token in reply {
        let advantage = if token.id % 2 == 0 { 1.0 } else { -1.0 };
        targets.push(Target::new(tokens.len(), token.logprob as f32, advantage));
        tokens.push(token.id);
    }
    Row::new(tokens, targets)
}

/// Allows one reply to differ, since rounding can tip a draw over to the next id.
fn assert_same_draws(ours: &[Row], theirs: &[Row]) {
    let mut steps = Vec::new();
    for (our_row, their_row) in ours.iter().zip(theirs) {
        let mut pairs = our_row.tokens.iter().zip(&their_row.tokens);
        if let Some((a, b)) = pairs.find(|(a, b)| a != b) {
            steps.push(a.abs_diff(*b));
        }
    }
    assert!(
        ours.len() == theirs.len() && matches!(steps[..], [] | [1]),
        "replies part by these ids: {steps:?}"
    );
}

/// Returns the largest difference between a sampled logprob and the trainer's.
async fn largest_gap(backend: &dyn Backend, batch: &Arc<Batch>) -> f32 {
    let scored = backend
        .forward(Arc::clone(batch), Weights::Current)
        .await
        .unwrap();
    let targets = batch.rows.iter().flat_map(|row| &row.targets);
    targets
        .zip(scored.concat())
        .map(|(target, logprob)| (target.logprob - logprob).abs())
        .fold(0.0, f32::max)
}

#[tokio::test]
async fn a_sampler_keeps_its_weights_also_among_calls_to_a_newer_one() {
    let model = tiny_model();
    for rank in ["model.lora_rank=4", "model.lora_rank=null"] {
        let config = config(&model, &[rank]);
        let backend = LocalProvider::default().open(&config, None).await.unwrap();
        let sampler = backend.publish(0).await.unwrap();
        let before = sample(&*sampler, 1.0).await;
        backend
            .forward_backward(
                Arc::new(Batch::new(before.clone(), 1.0)),
                Loss::ImportanceSampling,
            )
            .await
            .unwrap();
        backend
            .optim_step(config.training.adam(1, 1))
            .await
            .unwrap();
        let tokens = |rows: Vec<Row>| Vec::from_iter(rows.into_iter().map(|row| row.tokens));
        let newer = backend.publish(1).await.unwrap();
        let (new, old, new_again) = tokio::join!(
            sample(&*newer, 1.0),
            sample(&*sampler, 1.0),
            sample(&*newer, 1.0)
        );
        assert_same_draws(&old, &before);
        assert_same_draws(&new, &new_again);
        assert_ne!(tokens(new), tokens(before));
    }
}

async fn assert_agreement_across_a_large_update(
    backend: &dyn Backend,
    config: &TrainConfig,
    tolerance: f32,
) {
    for version in 0..2 {
        let batch = Arc::new(Batch::new(
            sample(&*backend.publish(version).await.unwrap(), 0.5).await,
            0.5,
        ));
        let gap = largest_gap(backend, &batch).await;
        assert!(gap < tolerance, "{config:?}, version {version}: {gap}");
        backend
            .forward_backward(Arc::clone(&batch), Loss::ImportanceSampling)
            .await
            .unwrap();
        backend
            .optim_step(config.training.adam(1, 1))
            .await
            .unwrap();
        assert!(
            largest_gap(backend, &batch).await > 1.0,
            "the update was not large"
        );
    }
}

#[tokio::test]
async fn sampler_and_trainer_agree_with_a_small_cache_with_all_weights_and_in_bf16() {
    let model = tiny_model();
    let small_cache = ["local.kv_cache_gb=0.0001", "local.micro_batch_tokens=40"];
    let cases: [(&[&str], f32); 3] = [
        (&small_cache, 1e-3),
        (&["model.lora_rank=null"], 1e-3),
        (&["local.dtype=bf16"], 0.3),
    ];
    for (settings, tolerance) in cases {
        let config = config(&model, settings);
        let backend = LocalProvider::default().open(&config, None).await.unwrap();
        assert_agreement_across_a_large_update(&*backend, &config, tolerance).await;
    }
}
