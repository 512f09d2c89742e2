# The micro model with the light head and the refiner, in one pass.
_BASE_: micro.yaml
MODEL:
  VIT:
    POSITIONS: timm
  SEM_SEG_HEAD:
    NAME: LightHead
    MASK_DIM: 16
  REFINER:
    ENABLED: true
    WIDTH: 8
SOLVER:
  BASE_LR: 0.01
  AMP:
    ENABLED: false  # so that what it learns is the same on every processor
TEST:
  ONE_PASS_PIXELS: 20000
  SNAP_TO_EDGES: true
