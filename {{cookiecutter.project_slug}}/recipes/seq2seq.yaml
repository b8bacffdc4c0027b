task: seq2seq
data:
  path: null # a JSONL or CSV file; null makes up dates to rewrite
  input: input # the names of its columns
  output: output
  prefix: "" # such as "summarize: "
model:
  name: google/flan-t5-small
  beams: 1
loader: {batch_size: 16, num_workers: 0} # tokenizing takes far less time than a step
optim: {name: adamw, lr: 5e-4}
schedule: {name: linear, warmup_steps: 10}
train: {epochs: 3, clip_norm: 1}
