# The paper's component table, with the frozen and plain-LoRA baselines that it lacks.
# RP: random perturbation. CGP: curvature-guided perturbation. GBR: the geodesic loss.
base: gta5/geco_dinov2_l
test: [cityscapes_val, bdd100k_val, mapillary_val]
seeds: [0, 1, 2]
baseline: LoRA
variants:
  Frozen: {MODEL.VIT.MODE: frozen, MODEL.GECO.ENABLED: false}
  Full fine-tuning: {MODEL.VIT.MODE: full, MODEL.GECO.ENABLED: false, SOLVER.BACKBONE_MULTIPLIER: 0.1}
  LoRA: {MODEL.GECO.ENABLED: false}
  RP + MSE: {MODEL.GECO.PERTURBATION: random, MODEL.GECO.CONSISTENCY: mse}
  RP + GBR: {MODEL.GECO.PERTURBATION: random}
  CGP + MSE: {MODEL.GECO.CONSISTENCY: mse}
  GeCo: {}
published:
  source: >-
    Zang et al., CVPR 2026, for DINOv2-L trained on GTA5: the supplement and, for the means of
    the variants other than GeCo, third-party summaries of the main paper.
  figures:
    Full fine-tuning: {mean: {mIoU: 61.8}, bdd100k_val: {mIoU: 57.4}}
    RP + MSE: {mean: {mIoU: 62.8}, bdd100k_val: {mIoU: 59.9}}
    RP + GBR: {mean: {mIoU: 64.1}, bdd100k_val: {mIoU: 59.5}}
    CGP + MSE: {mean: {mIoU: 65.7}, bdd100k_val: {mIoU: 62.2}}
    GeCo:
      mean: {mIoU: 67.7}
      cityscapes_val: {mIoU: 68.5}
      mapillary_val: {mIoU: 69.9}
      bdd100k_val:
        mIoU: 64.6
        IoU: {
          road: 93.0, sidewalk: 66.8, building: 93.9, wall: 32.6, fence: 53.1, pole: 49.5,
          traffic light: 59.1, traffic sign: 46.9, vegetation: 84.1, terrain: 48.7, sky: 87.0,
          person: 70.4, rider: 23.7, car: 95.4, truck: 74.6, bus: 81.8, train: 38.8,
          motorcycle: 70.3, bicycle: 56.1
        }
