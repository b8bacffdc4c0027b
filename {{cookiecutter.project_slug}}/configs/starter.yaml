# yaml-language-server: $schema=schemas/starter.json
task: starter # tasks/starter.py
seed: 0
model:
  hidden: 32
loader:
  batch_size: 64
optim:
  name: adam # adam, adamw, radam or sgd
  lr: 1e-2
train:
  epochs: 20
