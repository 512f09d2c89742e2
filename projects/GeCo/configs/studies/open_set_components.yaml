# The supplement's open-set component table, with the frozen and plain-LoRA baselines that it lacks.
base: open_set/cityscapes_dinov2_b
test: [acdc_poc, muad_test_ood]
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
  source: Zang et al., CVPR 2026, supplement, Table 2, for DINOv2-B trained on Cityscapes with RPL.
  figures:
    Full fine-tuning:
      acdc_poc: {AP: 90.6, FPR95: 0.5, mIoU: 61.6}
      muad_test_ood: {AP: 51.8, FPR95: 20.7, mIoU: 37.7}
    RP + MSE:
      acdc_poc: {AP: 91.5, FPR95: 0.4, mIoU: 62.1}
      muad_test_ood: {AP: 54.3, FPR95: 18.8, mIoU: 38.3}
    RP + GBR:
      acdc_poc: {AP: 89.9, FPR95: 0.4, mIoU: 62.0}
      muad_test_ood: {AP: 53.3, FPR95: 19.5, mIoU: 37.9}
    CGP + MSE:
      acdc_poc: {AP: 92.5, FPR95: 0.3, mIoU: 63.6}
      muad_test_ood: {AP: 55.2, FPR95: 16.9, mIoU: 40.2}
    GeCo:
      acdc_poc: {AP: 93.5, FPR95: 0.3, mIoU: 64.7}
      muad_test_ood: {AP: 58.6, FPR95: 15.1, mIoU: 41.5}
