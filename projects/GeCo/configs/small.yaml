# The paper's head on DINOv2-S, for any data.
_BASE_: base.yaml
MODEL:
  VIT:
    NAME: vit_small_patch14_dinov2.lvd142m
