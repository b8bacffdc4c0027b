# yaml-language-server: $schema=schemas/graph.json
task: graph
seed: 0
data:
  name: ogbn-proteins
  path: data # holds ogbn_proteins/; downloaded if it does not
  parts: 40
model: {name: gcn, hidden: 256, layers: 3, dropout: 0}
loader:
  batch_size: 1 # parts in a step, over all devices: raise it with hardware.devices
optim:
  name: adam
  lr: 0.01
train:
  epochs: 100
  eval_every_epochs: 20 # a pass over the whole graph costs several epochs
