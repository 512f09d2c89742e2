# Ablation of the open-set losses. The first variant trains without outliers.
base: tiny
train: $DETECTRON2_DATASETS/kitti/train
test: [$DETECTRON2_DATASETS/kitti/val, road_anomaly]
seeds: [0, 1, 2]
variants:
  No outliers: {}
  Contrastive: {DATASETS.OUTLIERS: coco, MODEL.OPEN_SET.CONTRASTIVE_WEIGHT: 1, MODEL.OPEN_SET.SCORE_WEIGHT: 0}
  Both: {DATASETS.OUTLIERS: coco, MODEL.OPEN_SET.CONTRASTIVE_WEIGHT: 1, MODEL.OPEN_SET.SCORE_WEIGHT: 1}
  Default: {DATASETS.OUTLIERS: coco}
