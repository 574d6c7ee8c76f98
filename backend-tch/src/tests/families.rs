//! Models with experts, with recurrent layers and with YaRN.

use super::*;

fn qwen3_moe() -> TempDir {
    tiny_model_with(json!({
        "model_type": "qwen3_moe",
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    }))
}

fn qwen3_5(model_type: &str) -> TempDir {
    tiny_model_with(json!({
        "model_type": model_type,
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 8,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 48,
    }))
}

#[tokio::test]
async fn sharing_a_prefix_and_recomputing_leave_the_gradient_unchanged() {
    for model in [
        qwen3_moe(),
        qwen3_5("qwen3_5_text"),
        qwen3_5("qwen3_5_moe_text"),
    ] {
        assert_one_gradient_under_any_budget(&model, &[4096, 16]).await;
    }
}

/// Returns the largest gap between sampler and trainer, over two turns and two sets of weights.
async fn gap_over_two_turns(model: &TempDir, settings: &[&str]) -> f32 {
    let config = config(model, settings);
    let backend = LocalProvider::default().open(&config, None).await.unwrap();
    let mut gap: f32 = 0.0;
    for version in 0..2 {
        let sampler = backend.publish(version).await.unwrap();
        let mut rows = sample(&*sampler, 1.0).await;
        let mut second_turns = Vec::new();
        for (number, row) in rows.iter().enumerate() {
            // Every other turn drops the end of the reply before it.
            let kept = &row.tokens[..row.tokens.len() - 5 * (number % 2)];
            let request = SampleRequest::new([kept, &[1, 2, 3]].concat(), 4);
            second_turns.push(sample_row(&*sampler, request));
        }
        rows.extend(futures::future::join_all(second_turns).await);

        let batch = Arc::new(Batch::new(rows, 1.0));
        gap = gap.max(largest_gap(&*backend, &batch).await);
        backend
            .forward_backward(batch, Loss::ImportanceSampling)
            .await
            .unwrap();
        backend
            .optim_step(config.training.adam(1, 1))
            .await
            .unwrap();
    }
    gap
}

#[tokio::test]
async fn sampler_and_trainer_agree_also_when_sequences_are_preempted_and_on_the_fast_paths() {
    // This holds about 200 tokens and 14 states.
    let small_cache = ["local.kv_cache_gb=0.0001", "local.micro_batch_tokens=40"];
    let fast_paths = ["local.fast_paths=[kernels, flash_attention]"];
    for model in [qwen3_moe(), qwen3_5("qwen3_5_moe_text")] {
        for settings in [&["model.lora_rank=null"][..], &small_cache, &fast_paths] {
            let gap = gap_over_two_turns(&model, settings).await;
            assert!(gap < 1e-3, "{settings:?}: {gap}");
        }
    }
}

#[tokio::test]
async fn with_recurrent_layers_they_agree_in_bf16() {
    let model = qwen3_5("qwen3_5_text");
    for rank in ["model.lora_rank=4", "model.lora_rank=null"] {
        let gap = gap_over_two_turns(&model, &[rank, "local.dtype=bf16", "training.lr=1e-3"]).await;
        assert!(gap < 0.3, "{rank}: {gap}");
    }
}

#[tokio::test]
async fn the_fused_kernels_apply_yarn() {
    let yarn = json!({"type": "yarn", "factor": 16, "original_max_position_embeddings": 64});
    let model = tiny_model_with(json!({"model_type": "qwen3", "rope_scaling": yarn}));
    let gap = gap_over_two_turns(&model, &["local.fast_paths=[kernels, flash_attention]"]).await;
    assert!(gap < 1e-3, "{gap}");
}
