"""Segmentation heads, which map backbone features to a class map."""

from geco.modeling.heads.base import Head, Prediction
from geco.modeling.heads.light import LightHead
from geco.modeling.heads.mask2former.head import Mask2FormerHead
