_BASE_: geco_dinov2_l.yaml
MODEL:
  VIT:
    NAME: eva02_large_patch14_224.mim_m38m
