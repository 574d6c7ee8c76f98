# Teaches a 135M model to rename, copy or delete a file with shell commands, in a sandbox.
# Each prompt opens with one worked renaming, so that the model tries the tool at all.
project: files
agent: shell
evaluator: exit-code:sh configs/data/check-files.sh
sandbox:
  kind: bubblewrap
shell:
  max_turns: 2
  timeout_s: 5
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 16
data:
  train: configs/data/files-train.jsonl
  val: configs/data/files-val.jsonl
  train_batch_size: 9
  max_response_length: 48
training:
  total_steps: 12
  lr: 3e-4
  val_before_train: true
  val_freq: 0
