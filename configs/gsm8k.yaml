# Grade-school word problems (GSM8K, by OpenAI, MIT licence) on a small model. It needs a GPU.
project: gsm8k
agent: chat
evaluator: math
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet
  val: hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet
  max_response_length: 512
sampling:
  val_temperature: 0
training:
  lr: 4e-5
  val_before_train: true
  val_freq: 50
