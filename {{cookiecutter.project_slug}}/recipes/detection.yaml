task: detection
data:
  path: null # a JSON file in COCO's format; null draws shapes
  val: null # the files of your own split, if you have one
  test: null
  images: null # their folder, if they are not beside the file, such as coco/{split}2017
model:
  name: resnet18.a1_in1k # fasterrcnn_resnet50_fpn_v2 is larger, and has learnt COCO's boxes
loader: {batch_size: 4}
optim: {name: adamw, lr: 3e-4, weight_decay: 0.01}
schedule: {name: cosine, warmup_steps: 20}
train: {epochs: 3, clip_norm: 10}
