_BASE_: geco_dinov2_l.yaml
DATASETS:
  TRAIN: [gta5, synthia]
