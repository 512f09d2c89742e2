# The supplement's sweep of the neighborhood's radius η.
base: gta5/geco_dinov2_l
test: [cityscapes_val, bdd100k_val, mapillary_val]
seeds: [0, 1, 2]
# The default bounds of 8 and 16 neighbors would flatten the sweep. Five is the minimum that
# leaves a residual outside a four-dimensional tangent space.
set: {MODEL.GECO.MIN_NEIGHBORS: 5, MODEL.GECO.MAX_NEIGHBORS: 64}
sweep: {key: MODEL.GECO.RADIUS, values: [0.25, 0.5, 0.75, 1, 1.25, 1.5]}
baseline: 0.75
published:
  source: >-
    Zang et al., CVPR 2026, supplement, for DINOv2-L trained on GTA5 and tested on Cityscapes, BDD100K
    and Mapillary.
  figures:
    0.25: {mean: {mIoU: 64.4}}
    0.5: {mean: {mIoU: 65.9}}
    0.75: {mean: {mIoU: 67.7}}
    1: {mean: {mIoU: 67.0}}
    1.25: {mean: {mIoU: 65.7}}
    1.5: {mean: {mIoU: 64.7}}
