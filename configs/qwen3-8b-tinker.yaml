# Qwen3-8B with LoRA 32 on the hosted Tinker service, or with --base-url on `rllm-train serve`. It goes after a task's file:
#   TINKER_API_KEY=... rllm-train --config configs/gsm8k.yaml --config configs/qwen3-8b-tinker.yaml
backend: remote
model:
  name: Qwen/Qwen3-8B
  lora_rank: 32
data:
  max_response_length: 1024
sampling:
  chat_template_kwargs: {enable_thinking: false}
training:
  lr: 2e-5
remote:
  server: tinker
