# yaml-language-server: $schema=../schemas/graph.json
base: ../graph.yaml
sweep:
  sampler: grid # grid, random or tpe; the last two need trials
  space:
    model.name: [gcn, sage]
    model.layers: [2, 3]
