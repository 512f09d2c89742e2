"""The floating-point operations of a job's matrix products.

Attention is counted. Recomputation, losses, deformable sampling and elementwise operations are not. A 1×1
convolution is counted at the patch grid, where it is cheapest.
"""

import math

from benchmarks.inputs import Job, get_vit_shape


def count_flops(job: Job) -> float:
    """Count the operations of one training step without the regularizer, or of one image."""
    cfg = job.load_config()
    vit, head, mask_former = cfg.MODEL.VIT, cfg.MODEL.SEM_SEG_HEAD, cfg.MODEL.MASK_FORMER
    width, depth, _ = get_vit_shape(cfg)
    patches = (job.crop // vit.PATCH_SIZE) ** 2
    tokens, levels, finest = patches + 1, [patches / 4, patches, 4 * patches], 16 * patches
    channels, queries = head.CONVS_DIM, mask_former.NUM_OBJECT_QUERIES

    # Multiply-adds of one window's forward pass.
    linears, attention = 12 * tokens * width**2, 2 * tokens**2 * width
    backbone = patches * 3 * vit.PATCH_SIZE**2 * width + depth * (linears + attention)
    samples = 3 * head.DEFORMABLE_TRANSFORMER_ENCODER_N_HEADS * head.DEFORMABLE_TRANSFORMER_ENCODER_N_POINTS
    per_token = channels * (2 * channels + 3 * samples + 2 * head.TRANSFORMER_ENC_DIM_FEEDFORWARD)
    decoder = 4 * patches * width * channels + head.TRANSFORMER_ENC_LAYERS * sum(levels) * per_token
    decoder += finest * (channels * (9 * channels + head.MASK_DIM) + queries * head.MASK_DIM)
    for layer in range(mask_former.DEC_LAYERS - 1):
        decoder += 2 * levels[layer % 3] * channels * (channels + queries)
        decoder += queries * channels * (9 * channels + 2 * mask_former.DIM_FEEDFORWARD + 2 * queries)

    if job.image is not None:
        stride = round(job.crop * (1 - cfg.TEST.WINDOW_OVERLAP))
        windows = math.prod(math.ceil((side - job.crop) / stride) + 1 for side in job.image)
        return 2 * windows * (backbone + decoder + job.crop**2 * queries * job.classes)
    # The backward pass repeats a product for each operand that needs a gradient; frozen weights need none.
    adapters = 18 * tokens * width * vit.LORA.RANK
    adapted = (max(vit.TAPS) + 1 - vit.LORA.FIRST_BLOCK) * (linears + 2 * attention + 3 * adapters)
    return 2 * job.batch * (backbone + adapted + 3 * decoder)
