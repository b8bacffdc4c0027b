# yaml-language-server: $schema=schemas/starter.json
task: starter # tasks/starter.py
seed: 0
model:
  hidden: 32
loader:
  batch_size: 64
optim:
  name: adam # or adamw, sgd, rmsprop, muon: any of torch.optim
  lr: 1e-2
  weight_decay: 0 # for adamw too, unlike torch's 0.01
train:
  epochs: 20
