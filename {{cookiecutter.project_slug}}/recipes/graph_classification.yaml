task: graph_classification
data:
  path: null # any of the TU data sets, such as MUTAG, unzipped; null makes up graphs
  folds: 10
  fold: 0
model: {layers: 4, width: 32, dropout: 0.5}
loader: {batch_size: 32, num_workers: 0}
optim: {name: adam, lr: 1e-2}
schedule: {name: cosine}
train: {epochs: 100, eval_every_epochs: 5}
