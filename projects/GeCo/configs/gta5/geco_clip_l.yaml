_BASE_: geco_dinov2_l.yaml
MODEL:
  VIT:
    NAME: vit_large_patch14_clip_quickgelu_336.openai
