# SoMA's published recipe (Yun et al., CVPR 2025). MODEL.GECO.ENABLED adds the regularizer.
_BASE_: geco_dinov2_l.yaml
MODEL:
  VIT:
    ADAPTER: soma
    LORA:
      TRAIN_BIAS: true
  GECO:
    ENABLED: false
SOLVER:
  BACKBONE_MULTIPLIER: 0.5
  SOMA_SCHEDULES_HEAD: true
