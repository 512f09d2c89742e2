"""GeCo: semantic segmentation that generalizes to unseen domains and detects unknown objects."""

import warnings
from typing import TYPE_CHECKING, Any

from geco.errors import GeCoError, explain_missing_detectron2

if TYPE_CHECKING:
    from geco.anomaly.scores import ANOMALY_SCORE_REGISTRY
    from geco.commands.calibrate import calibrate
    from geco.commands.check import check
    from geco.commands.evaluate import evaluate
    from geco.commands.export import export
    from geco.commands.predict import predict
    from geco.commands.train import train
    from geco.config import Role, add_config_key, add_geco_config, load_config
    from geco.inference.segmenter import Segmenter
    from geco.losses import LOSS_TERM_REGISTRY, LossTerm
    from geco.meta_arch import GeCo
    from geco.modeling import Head, Prediction

# fvcore scripts two losses as Detectron2 is imported. GeCo uses neither.
warnings.filterwarnings("ignore", "`torch.jit.script` is not supported", FutureWarning)

__all__ = ["GeCo", "GeCoError", "Segmenter"]
__all__ += ["calibrate", "check", "evaluate", "export", "predict", "train"]
__all__ += ["Role", "add_config_key", "add_geco_config", "load_config"]
__all__ += ["ANOMALY_SCORE_REGISTRY", "LOSS_TERM_REGISTRY", "Head", "LossTerm", "Prediction"]


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that `geco --help` and `geco.geometry` do not load Detectron2."""
    module: Any
    with explain_missing_detectron2():
        match name:
            case "calibrate":
                from geco.commands import calibrate as module
            case "check":
                from geco.commands import check as module
            case "evaluate":
                from geco.commands import evaluate as module
            case "export":
                from geco.commands import export as module
            case "predict":
                from geco.commands import predict as module
            case "train":
                from geco.commands import train as module
            case "Segmenter":
                from geco.inference import segmenter as module
            case "GeCo":
                import geco.meta_arch as module
            case "Role" | "add_config_key" | "add_geco_config" | "load_config":
                # `data` and `meta_arch` fill the catalogs and registries that Detectron2's classes read.
                import geco.config as module
                import geco.data
                import geco.meta_arch
            case "ANOMALY_SCORE_REGISTRY":
                from geco.anomaly import scores as module
            case "LOSS_TERM_REGISTRY" | "LossTerm":
                import geco.losses as module
            case "Head" | "Prediction":
                import geco.modeling as module
            case _:
                raise AttributeError(f"module 'geco' has no attribute {name!r}")
    return getattr(module, name)
