# The supplement's sweep of the perturbation's strength α.
base: gta5/geco_dinov2_l
test: [cityscapes_val, bdd100k_val, mapillary_val]
seeds: [0, 1, 2]
sweep: {key: MODEL.GECO.ALPHA, values: [0, 0.1, 0.25, 0.5, 0.75, 0.9, 1]}
baseline: 0.5
published:
  source: >-
    Zang et al., CVPR 2026, supplement, for DINOv2-L trained on GTA5 and tested on Cityscapes, BDD100K
    and Mapillary. Its figure for 0 repeats that of full fine-tuning.
  figures:
    0: {mean: {mIoU: 61.8}}
    0.1: {mean: {mIoU: 64.1}}
    0.25: {mean: {mIoU: 67.1}}
    0.5: {mean: {mIoU: 67.7}}
    0.75: {mean: {mIoU: 66.8}}
    0.9: {mean: {mIoU: 64.4}}
    1: {mean: {mIoU: 63.4}}
