# yaml-language-server: $schema=schemas/tabular.json
task: tabular
seed: 0
data:
  name: diabetes # or breast_cancer, wine, iris; or csv, with these:
  # path: sales.csv # or a folder with a file for each shop
  # target: units
  # subject: customer # whose rows stay on one side of each split
  # time: date # folds then move forward in time
  # group: shop # or [shop, item]; sweeps/tabular.yaml then searches for each
  # horizon: 7 # forecast so many steps ahead
  # drop: [id]
  folds: 5
  test_fraction: 0.15
  # refit: true # trains the final model again on all rows after its test, as a forecast does
model:
  name: gbdt # or dart
  learning_rate: 0.05
  num_leaves: 31
  params: {} # any other of LightGBM's parameters, such as max_bin: 63
