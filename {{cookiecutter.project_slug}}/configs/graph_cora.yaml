# yaml-language-server: $schema=schemas/graph.json
# The settings of Kipf and Welling (2017). docs/graph.md has the differences.
task: graph
seed: 0
data:
  name: cora # or citeseer, pubmed
  path: data # holds Cora/raw/; downloaded if it does not
model: {name: gcn, hidden: 16, layers: 2, dropout: 0.5, input_dropout: 0.5}
optim:
  name: adam
  lr: 0.01
  l2: 2.5e-4 # their 5e-4 * sum(w^2) / 2
train:
  epochs: 200
