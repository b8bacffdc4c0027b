# yaml-language-server: $schema=../schemas/starter.json
base: ../starter.yaml
sweep:
  sampler: grid # grid, random or tpe; the last two need trials
  space:
    optim.lr: [0.01, 0.001]
    model.hidden: [8, 32]
