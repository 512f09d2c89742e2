_BASE_: cityscapes_dinov2_b.yaml
DATASETS:
  TRAIN: [gta5]
