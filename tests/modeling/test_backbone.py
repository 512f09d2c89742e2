import itertools

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from detectron2.modeling import build_backbone
from safetensors.torch import save_file

from geco.config import load_config
from geco.errors import GeCoError
from geco.modeling import AdaptedViT, skip_weight_init
from geco.modeling.backbones.adapters import apply_projections
from geco.modeling.backbones.weights import PINNED_REVISIONS
from model_builders import build_micro_model, make_micro_config, make_random_samples, randomize_adapters

FAMILIES = [
    "vit_small_patch14_dinov2.lvd142m",
    "vit_small_patch14_reg4_dinov2.lvd142m",
    "eva02_large_patch14_224.mim_m38m",
    "vit_large_patch14_clip_quickgelu_336.openai",
    "vit_small_patch16_dinov3.lvd1689m",
]
VARIANTS = [
    "vit_giant_patch14_reg4_dinov2.lvd142m",  # gate and values in one layer
    "vit_small_plus_patch16_dinov3_qkvb.lvd1689m",
    "eva02_tiny_patch14_224.mim_in22k",
    "vit_pe_core_base_patch16_224.fb",
    "vit_base_patch16_siglip_224.v2_webli",  # no class token
    "deit3_small_patch16_224.fb_in1k",
]


def save_timm_model(name, directory):
    """Return a narrow timm model and the path of its weights in `directory`."""
    torch.manual_seed(0)
    vit = timm.create_model(name, num_classes=0, embed_dim=32, depth=4, num_heads=2, dynamic_img_size=True)
    with torch.no_grad():
        for parameter in vit.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    save_file(vit.state_dict(), directory / "model.safetensors")
    return vit.eval(), directory / "model.safetensors"


def make_pretrained_config(name, file, **overrides):
    return make_micro_config(
        MODEL__VIT__NAME=name, MODEL__VIT__PRETRAINED=True, MODEL__VIT__WEIGHTS=file, **overrides
    )


@torch.no_grad()
def assert_equals_timm(backbone, vit, size=None):
    images = torch.randn(1, 3, *size or vit.patch_embed.img_size)
    final, blocks = vit.forward_intermediates(images, indices=list(backbone.taps))
    pyramid = [
        F.interpolate(x, scale_factor=scale, mode="bilinear")
        for x, scale in zip(blocks, (4, 2, 1, 0.5), strict=True)
    ]
    torch.testing.assert_close(list(backbone(images).values())[:4], pyramid, atol=2e-4, rtol=1e-4)
    tokens = backbone(images).tokens()
    torch.testing.assert_close(tokens, final[:, vit.num_prefix_tokens :], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "adapter"),
    [*itertools.product(FAMILIES, ["lora", "soma", "rein"]), *((name, "lora") for name in VARIANTS)],
)
def test_initial_adapters_reproduce_timm_at_any_size(name, adapter, tmp_path):
    vit, file = save_timm_model(name, tmp_path)
    positions = "timm" if name == FAMILIES[0] else "auto"
    backbone = build_backbone(
        make_pretrained_config(
            name, file, MODEL__VIT__PATCH_SIZE=0, MODEL__VIT__ADAPTER=adapter, MODEL__VIT__POSITIONS=positions
        )
    )
    if backbone.rein:
        backbone.rein.scale.data.zero_()
    assert_equals_timm(backbone, vit, [side * backbone.patch_size for side in (4, 6)])


@pytest.mark.parametrize("name", FAMILIES[:4])
def test_the_authors_positions_reproduce_timm_at_its_native_size(name, tmp_path):
    vit, file = save_timm_model(name, tmp_path)
    settings = {"MODEL__VIT__POSITIONS": "authors", "INPUT__CROP__SIZE": vit.patch_embed.img_size}
    assert_equals_timm(
        build_backbone(make_pretrained_config(name, file, MODEL__VIT__PATCH_SIZE=14, **settings)), vit
    )


@pytest.mark.parametrize(
    ("name", "positions"),
    [
        ("vit_pe_core_base_patch16_224.fb", "authors"),
        ("vit_small_patch16_rope_mixed_224.naver_in1k", "auto"),
        ("vit_small_patch16_18x2_224", "auto"),  # parallel blocks
    ],
)
def test_a_model_whose_features_would_differ_is_rejected_by_name(name, positions, tmp_path):
    _, file = save_timm_model(name, tmp_path)
    with pytest.raises(GeCoError, match=f"{name} is not supported"):
        build_backbone(make_pretrained_config(name, file, MODEL__VIT__POSITIONS=positions))


@pytest.mark.parametrize("name", [*FAMILIES, VARIANTS[4]])
def test_pixels_are_normalized_as_in_pretraining(name):
    model, pretrained = build_micro_model(MODEL__VIT__NAME=name), timm.get_pretrained_cfg(name)
    expected = (0.2 - torch.tensor(pretrained.mean)) / torch.tensor(pretrained.std)
    torch.testing.assert_close(
        model.normalize_images(torch.full((1, 3, 64, 64), 51))[0, :, 0, 0], expected, atol=1e-4, rtol=0
    )


def test_soma_starts_from_the_smallest_singular_components():
    layer = build_micro_model(MODEL__VIT__ADAPTER="soma", MODEL__VIT__LORA__ALPHA=6.0).backbone.blocks[1].fc1
    left, values, right = np.linalg.svd(layer.weight.numpy(), full_matrices=False)
    np.testing.assert_allclose(
        layer.get_delta_weight("default").detach(), left[:, -4:] * values[-4:] @ right[-4:], atol=1e-6
    )
    x = torch.randn(1, 5, 32)
    principal = torch.tensor(left[:, :-4] * values[:-4] @ right[:-4])
    torch.testing.assert_close(
        apply_projections(x, layer, gain=torch.zeros(1, 5, 128)), x @ principal.T + layer.bias
    )


def test_skip_weight_init_skips_the_svd_only_inside_an_enabled_context():
    def is_decomposed():
        return bool(
            build_backbone(make_micro_config(MODEL__VIT__ADAPTER="soma")).blocks[1].fc1.initial_B.any()
        )

    with skip_weight_init(), skip_weight_init(enabled=False):
        assert not is_decomposed()
    with skip_weight_init(enabled=False):
        assert is_decomposed()


def test_rein_equals_its_formula_and_gain_scales_its_update():
    rein = randomize_adapters(build_micro_model(MODEL__VIT__ADAPTER="rein")).backbone.rein
    x, gain = torch.randn(2, 1, 6, 32)
    tokens, patches = rein.compute_tokens()[1], x[0, 1:]
    attention = torch.stack([(tokens @ patch / 32**0.5).softmax(0) for patch in patches])
    update = rein.to_update(attention[:, 1:] @ rein.to_values(tokens[1:]) + patches)
    torch.testing.assert_close(rein(x, 1, 1, gain)[0], torch.cat([x[0, :1], patches + gain[0, 1:] * update]))


@pytest.mark.download
def test_initial_adapters_reproduce_the_pretrained_dinov2():
    cfg = load_config("small", [("INPUT.CROP.SIZE", (518, 518)), ("MODEL.VIT.PATCH_SIZE", 14)])
    backbone, repository = build_backbone(cfg), f"timm/{cfg.MODEL.VIT.NAME}"
    source = {"hf_hub_id": f"{repository}@{PINNED_REVISIONS[repository]}"}
    vit = timm.create_model(cfg.MODEL.VIT.NAME, pretrained=True, pretrained_cfg_overlay=source)
    assert_equals_timm(backbone, vit.eval())


def test_the_papers_backbone_trains_4_7_million_weights():
    with torch.device("meta"):
        backbone = build_backbone(load_config("gta5/geco_dinov2_l", [("MODEL.VIT.PRETRAINED", False)]))
    assert sum(p.numel() for p in backbone.parameters() if p.requires_grad) == 4_718_592
    assert [shape.stride for shape in backbone.output_shape().values()] == [4, 8, 16, 32]


@pytest.mark.parametrize("mixed_precision", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_adapter_and_head_weight_gets_a_gradient(name, mixed_precision):
    model = randomize_adapters(build_micro_model(MODEL__VIT__NAME=name, SOLVER__AMP__ENABLED=mixed_precision))
    for parameter in model.sem_seg_head.parameters():  # matrices that start at zero pass no gradient back
        parameter.data += 0.01 * torch.randn_like(parameter)
    sum(model(make_random_samples()).values()).backward()
    trained = {
        key
        for key, parameter in model.named_parameters()
        if parameter.grad is not None and parameter.grad.any()
    }
    expected = {
        key for key, _ in model.named_parameters() if "lora_" in key or key.startswith("sem_seg_head.")
    }
    assert trained == expected
    assert sum("lora_A" in key for key in trained) == 3 * (7 if "eva" in name else 6)


@pytest.mark.parametrize("mode", ["frozen", "full"])
def test_the_other_modes_train_nothing_or_everything(mode):
    model = build_micro_model(MODEL__VIT__MODE=mode, MODEL__GECO__ENABLED=False)
    sum(model(make_random_samples()).values()).backward()
    untrained = {key for key, parameter in model.backbone.named_parameters() if parameter.grad is None}
    all_keys = {key for key, _ in model.backbone.named_parameters()}
    assert untrained == (all_keys if mode == "frozen" else {"norm.weight", "norm.bias"})


def test_frozen_blocks_build_no_graph():
    backbone = build_micro_model(MODEL__VIT__LORA__FIRST_BLOCK=2).backbone
    maps = backbone(torch.randn(1, 3, 64, 64)).values()
    assert [tap.requires_grad for tap in maps] == [False, False, True, True]


def test_projection_equals_pefts_forward_and_gain_scales_only_the_adapter():
    block = randomize_adapters(build_micro_model(MODEL__VIT__LORA__ALPHA=6.0)).backbone.blocks[1]
    x, gain = torch.randn(2, 2, 5, 32)
    torch.testing.assert_close(
        apply_projections(x, block.q, block.k, block.v), torch.cat([block.q(x), block.k(x), block.v(x)], -1)
    )
    frozen = block.proj.base_layer(x)
    torch.testing.assert_close(
        apply_projections(x, block.proj, gain=gain), frozen + gain * (block.proj(x) - frozen)
    )


@pytest.mark.parametrize("adapter", ["lora", "soma", "rein"])
def test_merged_adapters_give_the_same_features(adapter):
    backbone, images = (
        randomize_adapters(build_micro_model(MODEL__VIT__ADAPTER=adapter)).backbone,
        torch.randn(1, 3, 80, 64),
    )
    before = dict(backbone(images))
    backbone.merge_adapters()
    assert not any("lora" in key for key in backbone.state_dict())
    torch.testing.assert_close(dict(backbone(images)), before, atol=1e-4, rtol=1e-4)


def test_a_checkpoint_omits_pretrained_weights_and_detects_different_ones(tmp_path):
    vit, file = save_timm_model(FAMILIES[0], tmp_path)
    overrides = {"MODEL__VIT__PRETRAINED": True, "MODEL__VIT__WEIGHTS": file}
    state = build_micro_model(**overrides).get_trained_state_dict()
    assert all("lora_" in key or key == "backbone.checksum" for key in state if key.startswith("backbone."))
    build_micro_model(**overrides).load_state_dict(state)

    torch.save(vit.state_dict(), tmp_path / "same.pth")
    build_micro_model(**overrides | {"MODEL__VIT__WEIGHTS": tmp_path / "same.pth"}).load_state_dict(state)

    vit.blocks[0].mlp.fc1.bias.data[0] += 1
    torch.save(vit.state_dict(), tmp_path / "other.pth")
    with pytest.raises(GeCoError, match="checksums differ"):
        build_micro_model(**overrides | {"MODEL__VIT__WEIGHTS": tmp_path / "other.pth"}).load_state_dict(
            state
        )


def test_invalid_backbone_configs_raise_specific_errors(tmp_path):
    _, file = save_timm_model(FAMILIES[0], tmp_path)
    (tmp_path / "truncated.safetensors").write_bytes(file.read_bytes()[:999])
    for cfg, message in [
        (make_pretrained_config(FAMILIES[0], tmp_path / "none.pth"), "no file .*none.pth"),
        (make_pretrained_config(FAMILIES[0], tmp_path / "truncated.safetensors"), "truncated"),
        (make_pretrained_config(FAMILIES[0], file, MODEL__VIT__DEPTH=5), "does not contain the weights"),
        (make_pretrained_config(FAMILIES[0], file, MODEL__VIT__WIDTH=64), "does not contain the weights"),
        (make_pretrained_config("dinov9", file), "timm has no model"),
        (make_pretrained_config(FAMILIES[0] + "x", file), "timm has no model"),
        (make_micro_config(MODEL__VIT__TAPS=[0, 1, 2, 4]), "blocks 0 to 3"),
    ]:
        with pytest.raises(GeCoError, match=message):
            AdaptedViT(cfg)
