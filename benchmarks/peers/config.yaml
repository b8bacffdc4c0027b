# For plain_loop.py and lightning_trainer.py. The model and rates are configs/image.yaml's.
data: ???
device: cpu
seed: 0
model:
  hidden: 32
  layers: 2
  dropout: 0.1
batch_size: 64
eval_batch_size: ${batch_size}
lr: 3e-3
epochs: 10
log_every_steps: 100
