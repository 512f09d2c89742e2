# The paper's head on DINOv2-B, for any data.
_BASE_: large.yaml
MODEL:
  VIT:
    NAME: vit_base_patch14_dinov2.lvd142m
    TAPS: [3, 5, 7, 11]
    LORA:
      FIRST_BLOCK: 4
