# Teaches a 135M model to multiply by calling a calculator and reporting its result.
# Each prompt opens with one worked example, so that the model tries the tool at all.
project: math-tool
agent: math-tool
evaluator: math
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 16
data:
  train: configs/data/products-train.jsonl
  val: configs/data/products-val.jsonl
  train_batch_size: 8
  max_response_length: 48
training:
  total_steps: 8
  lr: 5e-4
  lr_schedule: linear
  val_before_train: true
  val_freq: 0
