# yaml-language-server: $schema=../schemas/graph.json
base: ../graph.yaml
sweep:
  sampler: grid # for a large space: tpe, with pruner: asha, reduction: 4 and trials: 100
  space:
    model.name: [gcn, sage]
    model.layers: [2, 3]
