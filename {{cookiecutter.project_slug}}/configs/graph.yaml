# yaml-language-server: $schema=schemas/graph.json
task: graph
seed: 0
data:
  name: karate # or cora, citeseer, pubmed, ogbn-proteins, ogbn-arxiv; or csv, with path: folder/
  parts: 1 # full-batch; or so many random parts an epoch
model:
  name: gcn # gcn, sage or gat
  hidden: 32
  layers: 2
  dropout: 0.5
  residual: false # true for many layers
optim:
  name: adam
  lr: 0.01
  l2: 2.5e-4
train:
  epochs: 50
