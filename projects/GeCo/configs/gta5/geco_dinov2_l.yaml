_BASE_: ../Base-Paper.yaml
DATASETS:
  TRAIN: [gta5]
  TEST: [cityscapes_val, bdd100k_val, mapillary_val]
