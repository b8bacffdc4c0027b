# yaml-language-server: $schema=../schemas/starter.json
base: ../starter.yaml
sweep:
  sampler: grid # for a large space: tpe, with pruner: asha, reduction: 4 and trials: 100
  space:
    optim.lr: [0.01, 0.001]
    model.hidden: [8, 32]
