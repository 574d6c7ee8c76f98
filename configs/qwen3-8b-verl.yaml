# Qwen3-8B on verl's Tinker server, which trains all weights. It goes after a task's file:
#   rllm-train --config configs/gsm8k.yaml --config configs/qwen3-8b-verl.yaml --base-url http://127.0.0.1:8000
backend: remote
model:
  name: Qwen/Qwen3-8B
  lora_rank: null
data:
  max_response_length: 1024
sampling:
  chat_template_kwargs: {enable_thinking: false}
training:
  lr: 1e-6
remote:
  server: verl
