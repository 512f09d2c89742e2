"""The GeCo regularizer as plain PyTorch, for any model's tokens.

Shapes: N tokens of width D, J neighbors, k tangent directions, C classes, M prototypes per class.
"""

from geco.geometry.geodesic import geodesic_distance
from geco.geometry.local import LocalGeometry, local_geometry, nearest_prototypes, tangent_space
from geco.geometry.perturbation import curvature_guided_noise, perturbation_size
from geco.geometry.prototypes import PrototypeBank

__all__ = [
    "LocalGeometry",
    "PrototypeBank",
    "curvature_guided_noise",
    "geodesic_distance",
    "local_geometry",
    "nearest_prototypes",
    "perturbation_size",
    "tangent_space",
]
