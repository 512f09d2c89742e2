# The default regularizer against plain LoRA, and against random noise scaled to the same gradient fraction.
base: tiny
train: $DETECTRON2_DATASETS/kitti/train
test: [$DETECTRON2_DATASETS/kitti/val, $DETECTRON2_DATASETS/camvid/day, $DETECTRON2_DATASETS/camvid/dusk, mapillary_val]
mean: [$DETECTRON2_DATASETS/camvid/dusk, mapillary_val]
seeds: [0, 1, 2]
baseline: LoRA
variants:
  LoRA: {MODEL.GECO.ENABLED: false}
  Random: {MODEL.GECO.PERTURBATION: random}
  GeCo: {}
