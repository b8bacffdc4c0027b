task: language_model
data:
  path: null # any UTF-8 text; null takes Python's own help pages
model: {layers: 4, heads: 4, width: 128, context: 64}
loader: {batch_size: 12, eval_batch_size: 64}
optim:
  name: adamw
  lr: 1e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
  exempt_bias_and_norm: true # so only the matrices decay
schedule: {name: cosine, warmup_steps: 100, final_factor: 0.1}
train:
  steps_per_epoch: 250 # validate this often
  epochs: 8
  clip_norm: 1
