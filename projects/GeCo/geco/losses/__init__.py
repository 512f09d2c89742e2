"""The training losses: the head's criterion, the GeCo regularizer and the open-set losses."""

from geco.losses.base import LOSS_TERM_REGISTRY, Diagnostics, LossTerm, Step
from geco.losses.objective import Objective
