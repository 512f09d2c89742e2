"""Datasets: public benchmarks, user directories and annotation exports, and generated scenes."""

from geco.data.catalog import DATASET_NAMES, open_dataset, register_datasets
from geco.data.dataset import Dataset, Record, SemanticClass, normalize_class_name, sample_evenly
from geco.data.decoding.images import (
    IMAGE_SUFFIXES,
    MaskedImage,
    read_image,
    read_masked_image,
    to_masked_image,
    to_rgb,
)
from geco.data.decoding.intensity import IntensityMapping
from geco.data.decoding.intensity_range import resolve_intensity_mapping
from geco.data.taxonomy.merging import merge_classes, remap_classes
from geco.data.validation.validate import validate_dataset, validate_for_training

register_datasets()
