# yaml-language-server: $schema=../schemas/image.json
base: ../image.yaml
sweep:
  sampler: grid # for a large space: tpe, with pruner: asha, reduction: 4 and trials: 100
  space:
    optim.lr: choice(0.01, 0.001)
    model.layers: range(1, 4) # 1, 2, 3
