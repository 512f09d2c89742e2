_BASE_: geco_dinov2_l.yaml
DATASETS:
  TEST: [acdc_fog_val, acdc_night_val, acdc_rain_val, acdc_snow_val]
