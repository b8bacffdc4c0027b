task: finetune
data:
  path: null # a folder with a subfolder for each class; null draws digits
  size: 224
model:
  name: resnet18.a1_in1k
loader: {batch_size: 32}
optim:
  name: adamw
  lr: 3e-3
  weight_decay: 0.01
  groups:
    backbone: {match: "backbone.*", lr_factor: 0.1, frozen_epochs: 2} # the new head learns first
schedule: {name: cosine, warmup_steps: 20}
train:
  steps_per_epoch: 50
  epochs: 10
  ema: 0.95 # validation and best.pt use the average of about the last 20 steps
