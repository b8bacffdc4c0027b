task: text_classifier
data:
  path: null # a CSV, JSONL or Parquet file; null makes up some reviews
  text: text # the names of its columns
  label: label
  max_tokens: 128
model:
  name: distilbert/distilbert-base-uncased
loader: {batch_size: 16, num_workers: 0} # tokenizing takes far less time than a step
optim: {name: adamw, lr: 5e-5, weight_decay: 0.01, exempt_bias_and_norm: true}
schedule: {name: linear, warmup_steps: 10}
train: {epochs: 3, clip_norm: 1}
