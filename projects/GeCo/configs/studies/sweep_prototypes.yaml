# The supplement's sweep of the number of prototypes per class, M_c; 0 keeps one mean per class.
base: gta5/geco_dinov2_l
test: [cityscapes_val, bdd100k_val, mapillary_val]
seeds: [0, 1, 2]
sweep: {key: MODEL.GECO.NUM_PROTOTYPES, values: [0, 10, 20, 50, 100]}
baseline: 50
published:
  source: >-
    Zang et al., CVPR 2026, supplement, for DINOv2-L trained on GTA5 and tested on Cityscapes, BDD100K
    and Mapillary.
  figures:
    0: {mean: {mIoU: 64.3}}
    10: {mean: {mIoU: 65.5}}
    20: {mean: {mIoU: 66.5}}
    50: {mean: {mIoU: 67.7}}
    100: {mean: {mIoU: 67.5}}
