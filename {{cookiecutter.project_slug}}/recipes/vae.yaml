task: vae
data:
  path: data/mnist.csv.gz # rows that begin with 784 pixels
model:
  latent: 16
  annealing: 0.25 # the KL term's weight reaches 1 after this share of the steps
loader: {batch_size: 64}
optim: {name: adam, lr: 2e-3}
schedule: {name: linear}
train: {epochs: 40}
