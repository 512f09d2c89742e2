# Synthetic-to-real streets, with all blocks adapted: the three adapters, and two with the regularizer.
base: light
train: $DETECTRON2_DATASETS/idda/train
test: [$DETECTRON2_DATASETS/camvid/dusk, $DETECTRON2_DATASETS/bdd]
seeds: [0, 1, 2]
baseline: LoRA
set: {MODEL.VIT.LORA.FIRST_BLOCK: 0}
variants:
  LoRA: {MODEL.GECO.ENABLED: false}
  SoMA: {MODEL.GECO.ENABLED: false, MODEL.VIT.ADAPTER: soma}
  Rein: {MODEL.GECO.ENABLED: false, MODEL.VIT.ADAPTER: rein, SOLVER.BACKBONE_MULTIPLIER: 1.0}
  LoRA + GeCo: {}
  SoMA + GeCo: {MODEL.VIT.ADAPTER: soma}
