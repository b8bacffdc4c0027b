# yaml-language-server: $schema=schemas/graph.json
task: graph
seed: 0
data:
  name: ogbn-arxiv
  path: data # holds ogbn_arxiv/; downloaded if it does not
model: {name: gcn, hidden: 256, layers: 3, dropout: 0.5, batch_norm: true}
optim:
  name: adam
  lr: 0.01
train:
  epochs: 500
  eval_every_epochs: 5
