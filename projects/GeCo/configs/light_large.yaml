# `light` on DINOv2-L, with larger crops and a longer schedule, for a GPU. Not measured.
_BASE_: light_base.yaml
INPUT:
  MIN_SIZE_TRAIN: [448, 896]
  CROP:
    SIZE: [448, 448]
  MIN_SIZE_TEST: 672
  MAX_SIZE_TEST: 2394
  MAX_SIZE_TRAIN: 3072
MODEL:
  VIT:
    NAME: vit_large_patch14_dinov2.lvd142m
    TAPS: [23, 23, 23, 23]
  SEM_SEG_HEAD:
    CONVS_DIM: 256
    MASK_DIM: 128
SOLVER:
  NOMINAL_ITER: 2000
  BASE_LR: 0.001
TEST:
  ONE_PASS_PIXELS: 1600000
  WINDOW: [672, 672]
