task: link_prediction
data_seed: null # each seed holds out other edges, as in the paper
data:
  path: null # Planetoid's files: Cora, CiteSeer or PubMed; null makes up a graph
model: {hidden: 32, latent: 16}
loader: {batch_size: 100000} # every step takes all edges
optim: {name: adam, lr: 1e-2}
train: {steps_per_epoch: 10, epochs: 20} # 200 steps, with a validation after every 10
