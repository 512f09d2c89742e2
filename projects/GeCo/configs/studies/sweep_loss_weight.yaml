# The supplement's sweep of the geodesic loss's weight λ.
base: gta5/geco_dinov2_l
test: [cityscapes_val, bdd100k_val, mapillary_val]
seeds: [0, 1, 2]
sweep: {key: MODEL.GECO.LOSS_WEIGHT, values: [0, 0.25, 0.5, 0.75, 1]}
baseline: 0.75
published:
  source: >-
    Zang et al., CVPR 2026, supplement, for DINOv2-L trained on GTA5 and tested on Cityscapes, BDD100K
    and Mapillary. Its figure for 0 repeats that of full fine-tuning.
  figures:
    0: {mean: {mIoU: 61.8}}
    0.25: {mean: {mIoU: 65.1}}
    0.5: {mean: {mIoU: 67.1}}
    0.75: {mean: {mIoU: 67.7}}
    1: {mean: {mIoU: 67.2}}
