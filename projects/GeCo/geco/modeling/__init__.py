"""The network: backbone, head and refiner. Importing this package registers them with Detectron2.

Shapes: B images of H×W pixels, N tokens of width D, C classes.
"""

from geco.modeling.backbones.vit import AdaptedViT, skip_weight_init
from geco.modeling.heads import Head, Prediction
from geco.modeling.network import Network
