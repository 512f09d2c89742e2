"""Metrics and projections of one model's tokens, aligned with the pretrained backbone's."""

from dataclasses import dataclass

import numpy as np
import torch
from detectron2.config import CfgNode
from scipy.linalg import orthogonal_procrustes
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_score
from sklearn.neighbors import NearestNeighbors

from geco.geometry import PrototypeBank
from geco.losses.regularizer import estimate_local_geometry
from geco.research.tokens.sampling import TokenSample

NUM_NEIGHBORS = 10
GEOMETRY_KEYS = tuple(
    f"MODEL.GECO.{key}"
    for key in ("RADIUS", "MIN_NEIGHBORS", "MAX_NEIGHBORS", "TANGENT_DIM", "NUM_PROTOTYPES")
)


@dataclass(frozen=True)
class TokenProjections:
    """Each list has one map per example image."""

    tsne: np.ndarray  # (N, 2)
    components: list[np.ndarray]  # (h, w, 3) principal components, from 0 to 1
    clusters: list[np.ndarray]  # (h, w): the majority class of each token's cluster
    curvature: list[np.ndarray]  # (h, w)


def compute_token_metrics(tokens: np.ndarray, pretrained: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Measure class separation and neighbor retention. `tokens` and `pretrained` are (N, D)."""
    search = NearestNeighbors(n_neighbors=NUM_NEIGHBORS, metric="cosine")
    neighbors, reference = (search.fit(points).kneighbors()[1] for points in (tokens, pretrained))
    return {
        "silhouette": float(silhouette_score(tokens, labels, metric="cosine")),
        "neighbors_of_same_class": 100 * float((labels[neighbors] == labels[:, None]).mean()),
        "neighbors_kept": 100 * float((neighbors[:, :, None] == reference[:, None]).any(-1).mean()),
    }


def project_tokens(
    sample: TokenSample, pretrained: np.ndarray, num_classes: int, geco_cfg: CfgNode
) -> TokenProjections:
    """Fit the projections on `sample` and apply them to its examples. `geco_cfg` is `cfg.MODEL.GECO`."""
    tokens, maps = sample.tokens, [example.tokens for example in sample.examples]
    pca = PCA(min(50, *tokens.shape), random_state=0).fit(tokens)
    reduced = pca.transform(tokens)
    # Principal axes have no fixed sign or order. Procrustes alignment makes the models' plots comparable.
    rotation, _ = orthogonal_procrustes(reduced[:, :3], PCA(3, random_state=0).fit_transform(pretrained))
    aligned = reduced[:, :3] @ rotation
    low, high = np.percentile(aligned, [2, 98], axis=0)
    components = [(token_map - pca.mean_) @ pca.components_[:3].T @ rotation for token_map in maps]
    initial = 1e-4 * aligned[:, :2] / aligned.std()  # the scale of scikit-learn's initialization
    tsne = TSNE(perplexity=min(30, len(tokens) / 4), init=initial, max_iter=500, random_state=0)
    return TokenProjections(
        tsne=tsne.fit_transform(reduced),
        components=[np.clip((values - low) / (high - low), 0, 1) for values in components],
        clusters=_compute_cluster_maps(sample, maps),
        curvature=_compute_curvature_maps(sample, maps, num_classes, geco_cfg),
    )


def _compute_cluster_maps(sample: TokenSample, maps: list[np.ndarray]) -> list[np.ndarray]:
    """Run k-means with one cluster per class in `sample`, and label each cluster with its majority class."""
    classes, class_indices = np.unique(sample.labels, return_inverse=True)
    kmeans = KMeans(len(classes), n_init=3, random_state=0).fit(sample.tokens)
    counts = np.zeros((len(classes), len(classes)))
    np.add.at(counts, (kmeans.labels_, class_indices), 1)
    majority = classes[counts.argmax(1)]
    return [majority[kmeans.predict(np.concatenate(tokens))].reshape(tokens.shape[:2]) for tokens in maps]


def _compute_curvature_maps(
    sample: TokenSample, maps: list[np.ndarray], num_classes: int, geco_cfg: CfgNode
) -> list[np.ndarray]:
    """Compute K from prototypes fitted to `sample`, as the pretrained backbone and plain LoRA have none."""
    bank = PrototypeBank(num_classes, sample.tokens.shape[1], geco_cfg.NUM_PROTOTYPES)
    bank.fit(torch.from_numpy(sample.tokens), torch.from_numpy(sample.labels))
    curvature_maps = []
    for tokens in maps:
        geometry = estimate_local_geometry(bank.prototypes, torch.from_numpy(tokens).flatten(0, 1), geco_cfg)
        curvature_maps.append(geometry.curvature.view(tokens.shape[:2]).numpy())
    return curvature_maps
