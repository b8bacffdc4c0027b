# yaml-language-server: $schema=schemas/image.json
task: image
seed: 0
data:
  name: digits # or mnist, fashion-mnist, cifar10, cifar100; or folder, with path: photos/
  resize: pretrained # crop and interpolate as pretrained weights expect; or plain
  bits: auto # scale 16-bit images by the bits that they use
  augment: {flip: false, rotate: 0, shift: 0, mixup: 0} # degrees; share of the side; alpha
model:
  name: cnn # or torchvision's resnet18, or timm/convnext_tiny, ..., with pretrained: true
  hidden: 32
  layers: 2
  dropout: 0.1
loss:
  label_smoothing: 0
  class_weights: null # or balanced, or {cat: 2}
loader:
  batch_size: 64 # over all devices together
optim:
  name: adam # or any class of torch.optim, such as adamw or sgd
  lr: 3e-3 # about 1e-4 for a pretrained model
  weight_decay: 0 # for adamw too, unlike torch's 0.01
  l2: 0 # the explicit penalty l2 * sum(w^2); see docs/l2.md
schedule:
  name: cosine # constant, cosine, linear, wsd, step or plateau
  warmup_epochs: 1
train:
  epochs: 10
hardware:
  device: auto # the GPU with the most free memory, or else the CPU
  devices: 1 # or more, or all
  channels_last: true
