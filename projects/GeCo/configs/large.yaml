# The paper's head on DINOv2-L, for any data.
_BASE_: Base-GeCo.yaml
INPUT:
  SCALE: 0
SOLVER:
  MAX_ITER: 0
