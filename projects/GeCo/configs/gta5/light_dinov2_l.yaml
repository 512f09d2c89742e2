# The paper's backbone, protocol and schedule, with the light head and the refiner. Not measured.
_BASE_: geco_dinov2_l.yaml
MODEL:
  SEM_SEG_HEAD:
    NAME: LightHead
    MASK_DIM: 128
  REFINER:
    ENABLED: true
TEST:
  SNAP_TO_EDGES: true
