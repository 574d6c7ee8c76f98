# Qwen3-8B with LoRA 32 on one large GPU. It goes after a task's file:
#   rllm-train --config configs/gsm8k.yaml --config configs/qwen3-8b-local.yaml
backend: local
model:
  name: Qwen/Qwen3-8B
  lora_rank: 32
data:
  max_response_length: 1024
sampling:
  chat_template_kwargs: {enable_thinking: false}
training:
  lr: 2e-5
local:
  device: cuda
