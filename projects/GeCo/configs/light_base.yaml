# `light` on DINOv2-B, at a slightly higher resolution.
_BASE_: light.yaml
INPUT:
  MIN_SIZE_TRAIN: [300, 600]
  MIN_SIZE_TEST: 448
  MAX_SIZE_TEST: 1596
MODEL:
  VIT:
    NAME: vit_base_patch14_dinov2.lvd142m
