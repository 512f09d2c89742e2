"""The Mask2Former head: pixel decoder, query decoder and criterion."""

from collections.abc import Mapping

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from torch import Tensor

from geco.errors import GeCoError
from geco.modeling.backbones.adapters import REIN_TOKEN_COUNT
from geco.modeling.backbones.vit import PYRAMID_SCALES, Pyramid
from geco.modeling.batch import Batch
from geco.modeling.heads.base import Features, Head, Prediction
from geco.modeling.heads.mask2former.criterion import Criterion
from geco.modeling.heads.mask2former.matching import match_queries
from geco.modeling.heads.mask2former.pixel_decoder import NORM_GROUPS, PixelDecoder
from geco.modeling.heads.mask2former.queries import QueryPrediction
from geco.modeling.heads.mask2former.query_decoder import QueryDecoder
from geco.modeling.heads.mask2former.targets import Targets
from geco.ops.cuda_graphs import on_host


@SEM_SEG_HEADS_REGISTRY.register()
class Mask2FormerHead(Head):
    classifier_name = "predictor.class_embed"
    graphable = True

    def __init__(self, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> None:
        super().__init__(cfg, input_shape)
        head, decoder, rein = cfg.MODEL.SEM_SEG_HEAD, cfg.MODEL.MASK_FORMER, input_shape.get("rein_tokens")
        width, encoder_heads = head.CONVS_DIM, head.DEFORMABLE_TRANSFORMER_ENCODER_N_HEADS
        divisors = NORM_GROUPS, encoder_heads, decoder.NHEADS
        if width != decoder.HIDDEN_DIM or any(width % divisor for divisor in divisors):
            raise GeCoError(
                f"MODEL.SEM_SEG_HEAD.CONVS_DIM is {width} and MODEL.MASK_FORMER.HIDDEN_DIM is "
                f"{decoder.HIDDEN_DIM}. Make them equal, and divisible by {NORM_GROUPS} and both head counts."
            )
        if not PYRAMID_SCALES.keys() <= input_shape.keys():
            raise GeCoError(
                f"Mask2FormerHead reads res2 to res5, but the backbone returns {', '.join(input_shape)}."
            )
        if rein and decoder.NUM_OBJECT_QUERIES > REIN_TOKEN_COUNT:
            raise GeCoError(
                f"Rein provides {REIN_TOKEN_COUNT} queries. Lower MODEL.MASK_FORMER.NUM_OBJECT_QUERIES."
            )
        self.pixel_decoder = PixelDecoder(
            [input_shape[name].channels for name in PYRAMID_SCALES],
            width=width,
            mask_width=head.MASK_DIM,
            ffn_width=head.TRANSFORMER_ENC_DIM_FEEDFORWARD,
            num_layers=head.TRANSFORMER_ENC_LAYERS,
            num_heads=encoder_heads,
            num_points=head.DEFORMABLE_TRANSFORMER_ENCODER_N_POINTS,
        )
        self.predictor = QueryDecoder(
            head.NUM_CLASSES,
            width=width,
            mask_width=head.MASK_DIM,
            ffn_width=decoder.DIM_FEEDFORWARD,
            num_queries=decoder.NUM_OBJECT_QUERIES,
            num_layers=decoder.DEC_LAYERS - 1,
            num_heads=decoder.NHEADS,
            token_width=rein.channels if rein else None,
        )
        self.embedding_width, self.deep_supervision = head.MASK_DIM, decoder.DEEP_SUPERVISION
        self.criterion = Criterion.from_config(cfg)

    def forward(self, features: Features, images: Tensor) -> QueryPrediction:
        mask_features, levels = self._decode_pixels(features)
        all_layers = self.training and self.deep_supervision
        logits, embeddings = self.predictor(levels, mask_features, all_layers, features.get("rein_tokens"))
        return QueryPrediction(logits, embeddings, mask_features)

    def compute_embedding(self, features: Features, images: Tensor) -> Tensor:
        return self._decode_pixels(features)[0]

    def losses(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        """Return the losses, each summed over the decoder's layers."""
        assert isinstance(prediction, QueryPrediction)
        targets = Targets.from_labels(
            batch.annotated_labels, batch.classes, self.criterion.ignored_as_background
        )
        if batch.has_partial_labels:
            targets = targets.with_partial_labels(batch, prediction.class_map)
        assignment = on_host(
            match_queries, self.criterion.compute_matching_costs(prediction, targets), batch.classes
        )
        losses = self.criterion.compute_losses(prediction, targets, assignment, batch.num_masks)
        return {name: by_layer.sum() for name, by_layer in losses.items()}

    def _decode_pixels(self, features: Features) -> tuple[Tensor, list[Tensor]]:
        """Run the pixel decoder. It resizes a `Pyramid`'s levels after projecting them, which is cheaper."""
        levels = (
            features.get_unscaled_level(name) if isinstance(features, Pyramid) else (features[name], 1.0)
            for name in PYRAMID_SCALES
        )
        return self.pixel_decoder(*zip(*levels, strict=True))
