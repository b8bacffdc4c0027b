# yaml-language-server: $schema=schemas/tabular.json
task: tabular
seed: 0
data:
  name: diabetes # or breast_cancer, wine, iris; or csv, with these:
  # path: sales.csv # or a folder with a file for each shop
  # target: units
  # time: date # folds then move forward in time
  # group: shop # sweeps/tabular.yaml then searches for each shop
  # horizon: 1 # forecast so many rows ahead
  # lags: [1, 2, 7]
  # windows: [7, 28]
  # drop: [id]
  folds: 5
  test_fraction: 0.15
  refit: false # true trains the final model again on all rows, after its test
model:
  name: gbdt # or dart
  learning_rate: 0.05
  num_leaves: 31
  params: {} # any other of LightGBM's parameters, such as max_bin: 63
