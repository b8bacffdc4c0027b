# The search that halving.py replays and runs: 160 settings of tests/fixture_tasks/mnist_mlp.py.
task: mnist_mlp
train: {epochs: 27}
schedule: {name: cosine}
loader: {num_workers: 0, eval_batch_size: 500}
hardware: {device: cpu, threads: 1}
sweep:
  space:
    optim.lr: [0.0001, 0.0003, 0.001, 0.003, 0.01]
    optim.l2: [0, 0.0001]
    model.hidden: [32, 64, 256, 512]
    model.dropout: [0, 0.3]
    loader.batch_size: [32, 128]
