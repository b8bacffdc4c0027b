# yaml-language-server: $schema=../schemas/graph.json
base: ../graph_proteins.yaml
sweep:
  sampler: grid # 18 trials
  space:
    optim.lr: [0.01, 0.001]
    model.hidden: [64, 128, 256]
    model.layers: range(3, 6) # 3, 4, 5
