# A short `tiny` at three quarters of its resolution, for screening many variants.
_BASE_: tiny.yaml
INPUT:
  MIN_SIZE_TRAIN: [192, 384]
  CROP:
    SIZE: [168, 168]
  MIN_SIZE_TEST: 288
  MAX_SIZE_TEST: 960
MODEL:
  GECO:
    MEASURE_PERIOD: 10
SOLVER:
  MAX_ITER: 500
TEST:
  WINDOW_OVERLAP: 0.25
