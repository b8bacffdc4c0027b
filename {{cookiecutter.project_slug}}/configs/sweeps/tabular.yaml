# yaml-language-server: $schema=../schemas/tabular.json
base: ../tabular.yaml
sweep:
  sampler: random # or tpe
  trials: 30 # for each group
  for_each: data.group # one search if that is not set
  space:
    model.num_leaves: int(tag(log, interval(4, 128)))
    model.max_depth: int(interval(2, 12))
    model.learning_rate: tag(log, interval(0.02, 0.2))
    model.lambda_l1: tag(log, interval(1e-3, 10))
    model.lambda_l2: tag(log, interval(1e-3, 10))
    model.bagging_fraction: interval(0.5, 1)
    model.feature_fraction: interval(0.5, 1)
