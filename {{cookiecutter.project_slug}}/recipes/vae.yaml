task: vae
data:
  path: null # a table with 784 pixels in each row; null draws digits
model:
  latent: 16
  annealing: 0.25 # the KL term's weight reaches 1 after this share of the steps
loader: {batch_size: 64}
optim: {name: adam, lr: 2e-3}
schedule: {name: linear}
train: {epochs: 40}
