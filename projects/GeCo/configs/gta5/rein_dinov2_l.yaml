# Rein (Wei et al., CVPR 2024), with GeCo's schedule. MODEL.GECO.ENABLED adds the regularizer.
_BASE_: geco_dinov2_l.yaml
MODEL:
  VIT:
    ADAPTER: rein
    LORA:
      FIRST_BLOCK: 0
  GECO:
    ENABLED: false
SOLVER:
  BACKBONE_MULTIPLIER: 1.0
  WEIGHT_DECAY: 0.05
