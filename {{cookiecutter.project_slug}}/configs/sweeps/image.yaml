# yaml-language-server: $schema=../schemas/image.json
base: ../image.yaml
sweep:
  sampler: grid # grid, random or tpe; the last two need trials
  space:
    optim.lr: choice(0.01, 0.001)
    model.layers: range(1, 4) # 1, 2, 3
