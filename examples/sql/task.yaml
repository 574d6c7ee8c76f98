# The tutorial's agent, reward and tasks. docs/tutorial.md has the commands.
project: sql
agent: examples/sql/agent.py:answer
evaluator: examples/sql/agent.py:score
data:
  train: sql/train.jsonl
  val: sql/val.jsonl
  train_batch_size: 8
  max_response_length: 64
sampling:
  val_temperature: 0
training:
  val_before_train: true
  val_freq: 0
  lr_schedule: linear
