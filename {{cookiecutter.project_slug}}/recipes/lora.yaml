task: lora
data:
  path: null # a JSONL or CSV file; null makes up restaurant bookings
  input: input # the names of its columns; [instruction, input] joins two
  output: output
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32 # bfloat16 halves the memory of the frozen weights
  rank: 8
  alpha: 16
  modules: null # peft's choice, often [q_proj, v_proj]; all-linear can learn more
loader: {batch_size: 8, num_workers: 0} # padding takes far less time than a step
optim: {name: adamw, lr: 1e-3}
schedule: {name: linear, warmup_steps: 5}
train:
  epochs: 2
  clip_norm: 1
  save_frozen: false # checkpoints hold the adapter only
