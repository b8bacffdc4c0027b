# yaml-language-server: $schema=schemas/reversi.json
task: reversi # sized for a CPU: a few minutes on two cores
seed: 0
model: {channels: 24, layers: 3, hidden: 0} # hidden: 256 adds a dense layer
play:
  games: 256
  batches_per_epoch: 50
  memory: 100000 # transitions
  epsilon_batches: 500
dqn:
  lookahead: 30 # moves before the target network's estimate; 1 is plain DQN
  target_every_batches: 20
  double: false
  symmetries: true
loader:
  batch_size: 256
optim:
  name: adam
  lr: 5e-3
schedule:
  name: cosine
train:
  epochs: 60
  eval_every_epochs: 5
hardware:
  channels_last: true
