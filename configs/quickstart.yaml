# Teaches a 135M model to answer sums directly. `rllm-train demo` runs it.
# The 400 sums of two numbers from 1 to 20 are split into 300 for training and 100 held out.
project: quickstart
agent: chat
evaluator: math
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 16
data:
  train: configs/data/addition-train.jsonl
  val: configs/data/addition-val.jsonl
  train_batch_size: 8
  max_response_length: 16
training:
  total_steps: 16
  lr: 5e-4
  lr_schedule: linear
  val_before_train: true
  val_freq: 0
algorithm:
  name: grpo
  group_size: 8
