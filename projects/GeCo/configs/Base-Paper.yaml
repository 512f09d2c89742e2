# Where the paper's experiments differ from the defaults for custom datasets.
_BASE_: Base-GeCo.yaml
INPUT:
  FOLLOW_SMALL_IMAGES: false
  RESAMPLING: mmseg
MODEL:
  VIT:
    POSITIONS: authors
  MASK_FORMER:
    IGNORED_AS_BACKGROUND: true
  GECO:
    ALPHA: 0.5
    GRADIENT_SHARE: 0.0
    BATCH_FRACTION: 1.0
