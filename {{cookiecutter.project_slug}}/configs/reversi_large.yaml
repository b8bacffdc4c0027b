# yaml-language-server: $schema=schemas/reversi.json
task: reversi # sized for a GPU
seed: 0
model: {channels: 192, layers: 10, hidden: 256}
play:
  games: 256
  batches_per_epoch: 2000
  memory: 1000000 # transitions: 19 MB
  epsilon_batches: 10000
dqn:
  lookahead: 12 # 1 is plain DQN
  target_every_batches: 200
  double: true
  symmetries: true
loader:
  batch_size: 512
optim:
  name: adam
  lr: 1e-4
  l2: 1e-6
schedule:
  name: cosine
  warmup_epochs: 0.5
train:
  epochs: 100
hardware:
  devices: 1 # for more, add strategy: dp
  channels_last: true
