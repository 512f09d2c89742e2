# `tiny` on generated street scenes: trained on clear days, tested in fog, night and rain and on unknown objects.
_BASE_: tiny.yaml
DATASETS:
  TRAIN: [scenes_train]
  TEST: [scenes_clear, scenes_fog, scenes_night, scenes_rain, scenes_unknown]
  OUTLIERS: scenes
INPUT:
  MIN_SIZE_TRAIN: [200, 300]
  MIN_SIZE_TEST: 224
  MAX_SIZE_TEST: 448
SOLVER:
  MAX_ITER: 400
