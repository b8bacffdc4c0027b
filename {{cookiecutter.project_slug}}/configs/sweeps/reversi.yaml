# yaml-language-server: $schema=../schemas/reversi.json
base: ../reversi.yaml
train:
  epochs: 10 # a short look at each point
sweep:
  sampler: grid # for a large space: tpe, with pruner: asha, reduction: 4 and trials: 100
  space:
    dqn.lookahead: [1, 30]
    dqn.double: [false, true]
