# Trains one 135M model in two roles on the quickstart's sums: two solvers answer, and a judge picks one of them.
project: solver-judge
agent: solver-judge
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
  total_steps: 12
  lr: 5e-4
  lr_schedule: linear
  val_before_train: true
  val_freq: 0
algorithm:
  group_size: 4
  # A judge's one letter then weighs as much as a solver's sentence.
  loss_agg_mode: seq-mean-token-mean
