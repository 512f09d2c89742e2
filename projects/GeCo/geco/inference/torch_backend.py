"""The PyTorch back end: a checkpoint's network, prepared for inference."""

import torch
from detectron2.config import CfgNode
from torch import Tensor

from geco.anomaly.novelty import attach_novelty
from geco.anomaly.settings import NoveltySettings
from geco.checkpoint import Checkpoint, make_config_for_loading
from geco.errors import GeCoError
from geco.meta_arch import build_model
from geco.modeling import skip_weight_init
from geco.ops import use_fast_paths
from geco.ops.cuda_graphs import GraphCache
from geco.tiling.pipeline import WindowModel
from geco.tiling.windows import Maps
from geco.utils.devices import resolve_device


class TorchBackend:
    def __init__(self, checkpoint: Checkpoint, cfg: CfgNode) -> None:
        self.device = resolve_device(cfg.MODEL.DEVICE)
        cfg = make_config_for_loading(cfg, checkpoint)
        cfg.MODEL.GECO.ENABLED, cfg.MODEL.EXTRA_LOSSES, cfg.DATASETS.OUTLIERS = False, [], ""
        with torch.random.fork_rng(devices=[]), skip_weight_init():  # keep the caller's random state
            self.network = network = build_model(cfg)
        try:
            network.load_state_dict(checkpoint.model)
        except GeCoError as error:
            raise GeCoError(f"{checkpoint.path}: {error}") from error
        attach_novelty(network, checkpoint.novelty, NoveltySettings.from_config(cfg))
        network.eval().requires_grad_(False)
        if network.vit:
            network.vit.merge_adapters()
        network.to(self.device)
        if network.vit:
            network.vit.cast_frozen_projections(network.compute_dtype)
        self.reset_graphs()

    def reset_graphs(self) -> None:
        """Discard the captured CUDA graphs, which would keep reading tensors that are replaced."""
        network = self.network
        is_allowed = self.device.type == "cuda" and network.cfg.SOLVER.CUDA_GRAPHS and use_fast_paths()
        self._predict: WindowModel = network.window_maps
        if is_allowed and network.is_graphable:
            self._predict = GraphCache(self._predict)

    @torch.no_grad()
    def __call__(self, images: Tensor, names: tuple[str, ...]) -> Maps:
        with torch.cuda.device_of(images):
            return self._predict(images, names)
