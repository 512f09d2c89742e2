_BASE_: ../Base-Paper.yaml
DATASETS:
  TRAIN: [cityscapes_train]
  TEST: [bdd100k_val, mapillary_val]
