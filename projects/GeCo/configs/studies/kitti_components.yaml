# The paper's component table at a size that a CPU can run, with the paper's α and a fixed λ.
base: screen
train: $DETECTRON2_DATASETS/kitti/train
test: [$DETECTRON2_DATASETS/kitti/val, $DETECTRON2_DATASETS/camvid/day, $DETECTRON2_DATASETS/camvid/dusk, mapillary_val]
mean: [$DETECTRON2_DATASETS/camvid/dusk, mapillary_val]
set: {MODEL.GECO.ALPHA: 0.5, MODEL.GECO.GRADIENT_SHARE: 0, MODEL.GECO.MEASURE_PERIOD: 100}
seeds: [0, 1, 2]
baseline: LoRA
variants:
  Frozen: {MODEL.VIT.MODE: frozen, MODEL.GECO.ENABLED: false}
  Full fine-tuning: {MODEL.VIT.MODE: full, MODEL.GECO.ENABLED: false, SOLVER.BACKBONE_MULTIPLIER: 0.01}
  LoRA: {MODEL.GECO.ENABLED: false}
  RP + MSE: {MODEL.GECO.PERTURBATION: random, MODEL.GECO.CONSISTENCY: mse}
  RP + GBR: {MODEL.GECO.PERTURBATION: random}
  CGP + MSE: {MODEL.GECO.CONSISTENCY: mse}
  GeCo: {}
