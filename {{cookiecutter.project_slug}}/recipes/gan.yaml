task: gan
data:
  path: null # a table with 784 pixels in each row; null draws digits
model: {latent: 32, width: 32}
loader: {batch_size: 64}
optim: {name: adam, lr: 1e-3, betas: [0.5, 0.999]} # for each network; optim.groups can set them apart
schedule: {name: linear}
train:
  epochs: 30
  keep_every_epochs: 10 # with no validation set, best.pt is simply the last model
