# Every key that GeCo reads, with its default. Other configs override these and may add none.
VERSION: 2
SEED: 42  # -1 draws a random one
OUTPUT_DIR: runs/geco

DATASETS:
  TRAIN: []  # registered names or directories; the classes come from these
  TEST: []
  OUTLIERS: ""  # a COCO directory, or `scenes` for generated shapes; enables open-set training

DATALOADER:
  NUM_WORKERS: -1  # threads. -1: none on a CPU, whose cores the model needs; up to 8 per GPU

INPUT:
  FORMAT: RGB
  # The intensities of high-bit-depth images that map to black and white. []: one measured range if the training
  # set is narrow-band, and else each image's bit depth. A dataset's `range` and `bands` take precedence.
  RANGE: []
  BANDS: []  # of a TIFF: the three that are red, green and blue, or one for gray, counted from 1
  RESAMPLING: area  # downscaling averages pixels. mmseg skips pixels, and shifts labels by half a pixel
  # Images are resized by this factor, within the maximum working size below.
  # 0 chooses both from the labels, unless a later config or an override sets one of the four sizes.
  SCALE: 1.0
  TYPICAL_SIZE: []  # of the training images, if uniform: smaller images are upscaled, by up to 1.5
  # Training: the short side is drawn from these (`choice`) or between two of them (`range`).
  MIN_SIZE_TRAIN: [256, 307, 358, 409, 460, 512, 563, 614, 665, 716, 768, 819, 870, 921, 972, 1024]
  MIN_SIZE_TRAIN_SAMPLING: choice
  MAX_SIZE_TRAIN: 2048
  # An image below the maximum working size is tested at SCALE, so reduce its training sizes in proportion.
  FOLLOW_SMALL_IMAGES: true
  CROP:
    SIZE: [512, 512]  # also the test window, unless TEST.WINDOW gives one
    SINGLE_CATEGORY_MAX_AREA: 0.75
  RARE_CLASS_PROBABILITY: 0.0  # of class-balanced sampling, which favors rare classes and crops around them
  RANDOM_FLIP: horizontal  # or none
  MIRRORED_CLASSES: []  # each class's id after a horizontal flip. []: from the training data
  COLOR_AUG_SSD: true  # photometric distortion
  # The maximum working size: a larger image is downscaled until its short and long sides fit these.
  # At test time, 0 removes a limit.
  MIN_SIZE_TEST: 1024
  MAX_SIZE_TEST: 2048
  TEST_ASPECT: 1.0  # a squarer image may exceed the short side, up to the area of one with this aspect ratio
  OUTLIERS:
    PROBABILITY: 0.5  # of pasting an object into a crop
    SCALES: [0.1, 0.125, 0.25, 0.5, 0.5, 0.75]
    MIN_IMAGE_SIZE: 480  # smaller COCO images are excluded
    # COCO images that show one of these, or a category named like a training class, are excluded.
    KNOWN_CATEGORIES: [person, bicycle, car, motorcycle, bus, train, truck, traffic light, stop sign]

MODEL:  # and DEVICE, which is cuda if there is a GPU and else cpu
  META_ARCHITECTURE: GeCo
  WEIGHTS: ""  # a GeCo checkpoint to fine-tune or evaluate
  EXTRA_LOSSES: []  # registered loss terms, in addition to the head's and those that the keys below enable
  PIXEL_MEAN: []  # RGB, from 0 to 255. []: the backbone's pretraining statistics
  PIXEL_STD: []

  BACKBONE:
    NAME: AdaptedViT
  VIT:
    NAME: vit_large_patch14_dinov2.lvd142m  # a timm ViT: DINOv2, DINOv3, EVA02, CLIP, SigLIP, ...
    WEIGHTS: ""  # a local copy of its published weights, instead of a download
    PRETRAINED: true  # false: random weights, or those of a checkpoint that holds them all
    WIDTH: 0  # these three reshape a model that is not pretrained; 0 keeps timm's value
    DEPTH: 0
    HEADS: 0
    PATCH_SIZE: 16  # the patch kernel is resized to this; 0 keeps the native size
    # Position embeddings. timm: timm's interpolation. authors: DINOv2's, as in the paper's release.
    POSITIONS: auto  # authors for DINOv2 without registers, and else timm
    TAPS: [7, 11, 15, 23]  # the blocks that feed the pyramid, fine to coarse
    MODE: lora  # trains adapters; or frozen, or full
    ADAPTER: lora  # or soma, or rein
    LORA:  # of each kind of adapter
      FIRST_BLOCK: 8  # this block and all later ones are adapted
      RANK: 16
      ALPHA: 16.0
      TRAIN_BIAS: false  # also train the biases of the adapted layers
    ACTIVATION_CHECKPOINTING: false  # recompute the blocks in the backward pass, to save memory

  SEM_SEG_HEAD:
    NAME: Mask2FormerHead  # or LightHead, which reads only the two widths
    NUM_CLASSES: 0  # 0 and []: from the training data or the checkpoint
    CLASS_NAMES: []
    CONVS_DIM: 256
    MASK_DIM: 256
    TRANSFORMER_ENC_LAYERS: 6
    TRANSFORMER_ENC_DIM_FEEDFORWARD: 1024
    DEFORMABLE_TRANSFORMER_ENCODER_N_HEADS: 8
    DEFORMABLE_TRANSFORMER_ENCODER_N_POINTS: 4
  LIGHT_HEAD:  # a nearest-class-mean bias, added to the logits at inference
    CENTROID_WEIGHT: 12.0  # logit penalty per unit of cosine margin to the nearest class centroid
    MAX_COSINE_MARGIN: 0.2  # upper bound of that margin, which protects thin classes
  REFINER:  # restores thin structures from the image, after any head
    ENABLED: false
    WIDTH: 24
    STRIDE: 2  # of its output: 1 or 2
    SNAP_DILATIONS: [8, 4, 2, 1]  # one joint bilateral pass for each, with TEST.SNAP_TO_EDGES
    SNAP_RANGE_SIGMA: 0.2  # color scale of that filter, in local standard deviations
  MASK_FORMER:
    HIDDEN_DIM: 256  # must equal CONVS_DIM
    NUM_OBJECT_QUERIES: 100
    NHEADS: 8
    DIM_FEEDFORWARD: 2048
    DEC_LAYERS: 10  # predictions: one before the first layer and one after each of nine
    DEEP_SUPERVISION: true
    NO_OBJECT_WEIGHT: 0.1
    CLASS_WEIGHT: 2.0
    MASK_WEIGHT: 5.0
    DICE_WEIGHT: 5.0
    TRAIN_NUM_POINTS: 12544
    OVERSAMPLE_RATIO: 3.0
    IMPORTANCE_SAMPLE_RATIO: 0.75
    IGNORED_AS_BACKGROUND: false  # true follows Mask2Former: every mask learns to reject ignored pixels

  GECO:
    ENABLED: true  # false gives plain LoRA, with no second pass
    RADIUS: 0.75  # η
    ALPHA: 6.0  # α; the paper's configs have 0.5
    NUM_PROTOTYPES: 50  # M_c, per class; 0 keeps one mean per class
    LOSS_WEIGHT: 0.75  # λ
    MIN_NEIGHBORS: 8
    MAX_NEIGHBORS: 16
    TANGENT_DIM: 4  # k
    BETA: 0.2  # β
    PERTURBATION: curvature  # or random
    CONSISTENCY: geodesic  # or mse
    GRADIENT_SHARE: 0.1  # adapt λ to reach this fraction of the adapters' gradient; 0 keeps λ fixed
    MEASURE_PERIOD: 50  # steps between measurements of that fraction
    FIRST_BLOCK: 0  # adapted blocks before this one are not perturbed, and both passes share them
    BATCH_FRACTION: 0.5  # of each batch goes through the perturbed pass, and at least one image

  NOVELTY:  # the default anomaly score
    NUM_PROTOTYPES: 1000  # k-means prototypes, divided evenly among the classes
    MIN_PROTOTYPES_PER_CLASS: 8
    MAX_PROTOTYPES_PER_CLASS: 200
    FIT_IMAGE_RATIO: 4  # images to fit on, as a multiple of TEST.CALIBRATION_IMAGES
    FIT_PIXELS: 200000  # working pixels sampled from each of those images
    FIT_WINDOWS: 4  # maximum number of windows sampled from each
    CONFIDENCE_THRESHOLD: 0.8  # class probability above which a token counts as confident
    MAX_SHIFT_RATIO: 0.7  # limit on a domain shift's norm, relative to the mean distance from the class mean
    MAX_SHIFT_NORM: 0.42  # absolute limit on that norm
    IMAGE_SHIFT_AREA: 0.05  # confident area fraction that gives the per-image shift half its weight; 0 disables it
    SMOOTHING_TEMPERATURE: 0.07  # of the softmax that averages over similar tokens; 0 disables the smoothing
    LOGIT_UNCERTAINTY_WEIGHT: 0.75  # of the negative max logit, in standard deviations of the prototype distance
    CLASS_MAP_UNCERTAINTY_WEIGHT: 0.4  # the same for a head without logits, whose class map saturates
    OUTLIER_EXPOSURE_SCALE: 2.0  # factor on that weight after training with outliers
    NO_CLASS_WEIGHT: 1.0  # of the no-class probability, after training with outliers
    UNCERTAINTY_SHARING: 0.6  # fraction of the uncertainty that is averaged over similar tokens
    UPSAMPLE_FACTOR: 7  # output positions along a token's side
    UPSAMPLE_SIGMA: 0.7  # spatial sigma of the joint bilateral upsampling, in tokens; 0 upsamples bilinearly
    FLOOR_SLOPE: 7.0  # rise of the image-level floor per unit of median score above the threshold; 0 disables it
    THRESHOLD_MARGIN: 1.9  # factor on the threshold's distance from the median, for domain shift

  OPEN_SET:  # read when DATASETS.OUTLIERS is set
    CONTRASTIVE_WEIGHT: 0.0  # RPL's pixel contrastive loss; the paper has 1
    SCORE_WEIGHT: 0.1  # RbA's loss on the anomaly score

SOLVER:
  MAX_ITER: 40000  # 0: proportional to the square root of the training image count, by the next two keys
  NOMINAL_ITER: 40000  # the steps for NOMINAL_IMAGES images. Smaller sets get at least min(this, 1,000)
  NOMINAL_IMAGES: 25000
  IMS_PER_BATCH: 4  # over all devices and accumulation steps
  ACCUMULATION_STEPS: 1
  BASE_LR: 0.0001  # the head's
  BACKBONE_MULTIPLIER: 2.0  # the adapters' learning rate relative to the head's; lower it for full fine-tuning
  WEIGHT_DECAY: 0.01
  SOMA_WEIGHT_DECAY: [0.05, 0.00001]  # of SoMA's adapters, start and end of a cosine schedule
  SOMA_SCHEDULES_HEAD: false  # the head follows that schedule too, instead of WEIGHT_DECAY
  POLY_LR_POWER: 0.9
  WARMUP_FRACTION: 0.0  # of MAX_ITER
  CLIP_GRADIENTS:
    ENABLED: false
    CLIP_VALUE: 1.0  # the maximum global gradient norm
  AVERAGE:  # an exponential moving average (EMA) of the weights, which becomes the final model
    ENABLED: true
    START_FRACTION: 0.3  # of MAX_ITER
    HORIZON_FRACTION: 0.125  # of MAX_ITER: a decay of 0.9998 at 40,000 steps
  AMP:
    ENABLED: true  # bfloat16 where the device computes it natively, and else float16 on a GPU
  CUDA_GRAPHS: true
  COMPILE: auto  # always or never. auto: for 5,000 steps or more on a GPU without CUDA graphs
  CHECKPOINT_PERIOD: 2000  # steps
  CHECKPOINT_MINUTES: 10.0
  CHECKPOINTS_KEPT: 2

TEST:
  EVAL_PERIOD: 0  # steps between evaluations during training; 0: only at the end
  ONE_PASS_PIXELS: 0  # an image of up to this many working pixels takes one pass; a larger one, sliding windows
  WINDOW: []  # the sliding window's height and width. []: the crop size
  WINDOW_OVERLAP: 0.3333  # strides of 341 for windows of 512, and 683 for 1024
  SNAP_TO_EDGES: false  # align class boundaries with image edges, by the refiner's joint bilateral filter
  AUG:
    ENABLED: false
    SCALES: [0.5, 0.75, 1.0, 1.25, 1.5, 1.75]
    FLIP: true
  ANOMALY_SCORE: novelty  # or rba, max_logit, msp, entropy, energy, eam
  ANOMALY_SMOOTHING: false  # RPL's 7×7 Gaussian
  FALSE_ALARM_RATE: 0.01  # the fraction of known pixels that may exceed the threshold
  CALIBRATION_IMAGES: 16  # training images that set the threshold; at most a third of the set
