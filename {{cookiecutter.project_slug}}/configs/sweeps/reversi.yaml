# yaml-language-server: $schema=../schemas/reversi.json
base: ../reversi.yaml
train:
  epochs: 10 # a short look at each point
sweep:
  sampler: grid # grid, random or tpe; the last two need trials
  space:
    dqn.lookahead: [1, 30]
    dqn.double: [false, true]
