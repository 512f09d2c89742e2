# The paper's open-set recipe: the contrastive loss alone. A SCORE_WEIGHT adds the loss on the score.
_BASE_: ../Base-Paper.yaml
DATASETS:
  TRAIN: [cityscapes_train]
  TEST: [acdc_poc, muad_test_ood]
  OUTLIERS: coco
MODEL:
  VIT:
    NAME: vit_base_patch14_dinov2.lvd142m
    TAPS: [3, 5, 7, 11]
    LORA:
      FIRST_BLOCK: 4
  OPEN_SET:
    CONTRASTIVE_WEIGHT: 1.0
    SCORE_WEIGHT: 0.0
TEST:
  ANOMALY_SCORE: rba
