"""The registered benchmarks: their layouts, label spaces and test protocols."""

from dataclasses import replace
from pathlib import Path

from geco.data.benchmarks.layouts import Benchmark, FilePattern, Layout
from geco.data.benchmarks.readers import ACDC_URL, AcdcPocDataset, HalfSizeDataset, SynthiaDataset
from geco.data.decoding.images import open_image
from geco.data.decoding.labels import LabelTable
from geco.data.sources.file_dataset import TestSizes
from geco.data.sources.listing import Listing
from geco.data.taxonomy import label_spaces as ids
from geco.errors import GeCoError

# The test sizes of the paper's release, which has windows of 512 and 1024.
_FIT_2048: TestSizes = {512: (1024, 2048), 1024: (1024, 2048)}
_BDD_SIZES: TestSizes = {512: (720, 1280), 1024: (1024, 2048)}
_ACDC_SIZES: TestSizes = {512: (540, 960), 1024: (1080, 1920)}

# Numbered files only: other projects' converters leave `<n>_labelTrainIds.png` beside the labels.
_NUMBERED = r"(?:.*/)?(\d+)"
_URBANSYN_NAME = r"(?:rgb_|ss_)?(\d+)"


def _find_gta5_defects(images: Listing, labels: Listing) -> dict[str, set[str]]:
    return {
        "pairs whose image and label differ in size": {str(number) for number in range(20801, 20861)},
        "blank frames": {"15188", "17705"},
    }


def _find_bdd_defects(images: Listing, labels: Listing) -> dict[str, set[str]]:
    # One published archive has up to four unpaired images and labels in a split. More mean a broken copy.
    unpaired = images.keys() - labels.keys(), labels.keys() - images.keys()
    return {
        "unpaired files": unpaired[0] | unpaired[1] if max(map(len, unpaired)) <= 4 else set(),
        "portrait images whose labels are landscape": {
            name for name in images.keys() & labels.keys() if _is_transposed(name, images, labels)
        },
    }


def _is_transposed(name: str, images: Listing, labels: Listing) -> bool:
    try:
        with open_image(Path(images[name][0])) as image:
            height, width = image.size
        if height <= width:
            return False
        with open_image(Path(labels[name][0])) as label:
            return label.size == (width, height)
    except GeCoError:
        return False  # stays in the dataset, where validation reports it


def _find_unscored_obstacles(images: Listing, labels: Listing) -> dict[str, set[str]]:
    return {"frames that the benchmark does not evaluate": {f"validation_{n}" for n in (19, *range(21, 30))}}


def _define_cityscapes(split: str, count: int) -> Benchmark:
    # The test split's label files are placeholders.
    labels = None if split == "test" else FilePattern(f"gtFine/{split}", "(.+)_gtFine_labelIds")
    layout = Layout(FilePattern(f"leftImg8bit/{split}", "(.+)_leftImg8bit"), labels, ids.LABEL_IDS)
    server = None if labels else "cityscapes"
    url = "https://www.cityscapes-dataset.com/downloads/"
    return Benchmark("cityscapes", url, (layout,), count, server=server, test_sizes=_FIT_2048)


def _define_bdd100k(split: str, count: int) -> Benchmark:
    images = FilePattern(f"images/10k/{split}|10k/{split}|images/{split}")
    labels = FilePattern(f"labels/sem_seg/masks/{split}|labels/{split}", "(.+?)(?:_train_id)?")
    layouts = (Layout(images, labels, ids.TRAIN_IDS),)
    url = "https://www.bdd100k.com"
    return Benchmark("bdd100k", url, layouts, count, test_sizes=_BDD_SIZES, find_exclusions=_find_bdd_defects)


def _define_mapillary(split: str, count: int) -> Benchmark:
    versions = {"v1.2/labels": ids.MAPILLARY_V1_IDS, "labels": ids.MAPILLARY_V1_IDS}
    versions["v2.0/labels"] = ids.MAPILLARY_V2_IDS
    layouts = tuple(
        Layout(FilePattern(f"{split}/images"), FilePattern(f"{split}/{labels}"), table)
        for labels, table in versions.items()
    )
    url = "https://www.mapillary.com/dataset/vistas"
    return Benchmark("mapillary", url, layouts, count, test_sizes=_FIT_2048)


def _define_acdc(condition: str, split: str) -> Benchmark:
    images = FilePattern(f"rgb_anon/{condition}/{split}", "(.+)_rgb_anon")
    layouts = tuple(
        Layout(images, None if split == "test" else FilePattern(f"gt/{condition}/{split}", pattern), table)
        for pattern, table in (("(.+)_gt_labelTrainIds", ids.TRAIN_IDS), ("(.+)_gt_labelIds", ids.LABEL_IDS))
    )
    count = {"train": 400, "val": 106 if condition == "night" else 100, "test": 500}[split]
    server = "acdc" if split == "test" else None
    return Benchmark("acdc", ACDC_URL, layouts, count, server=server, test_sizes=_ACDC_SIZES)


def _define_acdc_poc(table: LabelTable) -> Benchmark:
    rebuilt = "POC_ACDC_VAL_RECONSTRUCTED"
    # Rebuilding copies the labels, so name one copy before searching for any.
    copies = [
        f"{root}/{archive}/gt"
        for root in (rebuilt, "POC_ACDC_VAL")
        for archive in ("gt_trainval", "rgb_anon_trainvaltest")
    ]
    labels = FilePattern("|".join([*copies, "gt"]))
    layouts = tuple(
        Layout(FilePattern("rgb_anon", suffixes=(suffix,)), labels, table) for suffix in (".png", ".npz")
    )
    url = "https://github.com/naver/poc"
    return Benchmark("acdc_poc", url, layouts, has_anomalies=True, dataset_type=AcdcPocDataset)


def _define_muad(split: str, count: int) -> Benchmark:
    directories = [split, *_MUAD_ALIASES.get(split, [])]
    layout = Layout(
        FilePattern("|".join(f"{name}/leftImg8bit" for name in directories), "(.+?)(?:_leftImg8bit)?"),
        FilePattern("|".join(f"{name}/leftLabel" for name in directories), "(.+?)(?:_leftLabel)?"),
        ids.MUAD_OOD_IDS if "ood" in split else ids.MUAD_IDS,
    )
    return Benchmark("muad", "https://muad-dataset.github.io", (layout,), count, has_anomalies="ood" in split)


def _define_anomaly_set(directories: str, url: str, count: int, layout: Layout) -> Benchmark:
    repacked = Layout(FilePattern("images", _NUMBERED), FilePattern("labels_masks", _NUMBERED), layout.table)
    return Benchmark(directories, url, (layout, repacked), count, classes=(), has_anomalies=True)


def _define_smiyc(directories: str, count: int) -> Benchmark:
    images = FilePattern("images", "(validation.*)")
    labels = FilePattern("labels_masks", "(validation.*)_labels_semantic")
    url = "https://segmentmeifyoucan.com/datasets"
    return _define_anomaly_set(directories, url, count, Layout(images, labels, ids.ANOMALY_IDS))


_MUAD_ALIASES = {"train": ["train2"], "test_id": ["test_ID"], "test_ood": ["test_OOD"]}
_MUAD_SPLITS = {
    "train": 3420,
    "val": 492,
    "test_id": 551,
    "test_ood": 1668,
    "test_id_low_adv": 605,
    "test_id_high_adv": 602,
    "test_ood_low_adv": 1552,
    "test_ood_high_adv": 1421,
}

BENCHMARKS: dict[str, Benchmark] = {
    "gta5": Benchmark(
        "gta5",
        "https://download.visinf.tu-darmstadt.de/data/from_games/",
        (Layout(FilePattern("images", _NUMBERED), FilePattern("labels", _NUMBERED), ids.GTA5_IDS),),
        image_count=24966 - 62,
        find_exclusions=_find_gta5_defects,
    ),
    "synthia": Benchmark(
        "synthia",
        "https://synthia-dataset.net/downloads/",
        (Layout(FilePattern("RGB", _NUMBERED), FilePattern("GT/LABELS", _NUMBERED), ids.SYNTHIA_IDS),),
        image_count=9400,
        dataset_type=SynthiaDataset,
    ),
    "urbansyn": Benchmark(
        "urbansyn",
        "https://www.urbansyn.org",
        (Layout(FilePattern("rgb", _URBANSYN_NAME), FilePattern("ss", _URBANSYN_NAME), ids.URBANSYN_IDS),),
        image_count=7539,
    ),
    "cityscapes_train": _define_cityscapes("train", 2975),
    "cityscapes_val": _define_cityscapes("val", 500),
    "cityscapes_test": _define_cityscapes("test", 1525),
    "bdd100k_train": _define_bdd100k("train", 7000),
    "bdd100k_val": _define_bdd100k("val", 1000),
    "mapillary_train": _define_mapillary("training", 18000),
    "mapillary_val": replace(_define_mapillary("validation", 2000), dataset_type=HalfSizeDataset),
    **{
        f"acdc_{condition}_{split}": _define_acdc(condition, split)
        for condition in ("fog", "night", "rain", "snow")
        for split in ("train", "val", "test")
    },
    "acdc_poc": _define_acdc_poc(ids.ACDC_POC_IDS),
    "acdc_poc_naver": _define_acdc_poc(ids.ACDC_POC_NAVER_IDS),
    **{f"muad_{split}": _define_muad(split, count) for split, count in _MUAD_SPLITS.items()},
    "road_anomaly": _define_anomaly_set(
        "RoadAnomaly|RoadAnomaly_jpg|road_anomaly",
        "https://www.epfl.ch/labs/cvlab/data/road-anomaly/",
        60,
        Layout(
            FilePattern("frames", "([^/]+)"),
            FilePattern("frames", r"(.+)\.labels/labels_semantic"),
            ids.ROAD_ANOMALY_IDS,
        ),
    ),
    "smiyc_anomaly": _define_smiyc(
        "smiyc_anomaly|dataset_AnomalyTrack|smiyc/dataset_AnomalyTrack|RoadAnomaly21", 10
    ),
    "smiyc_obstacle": replace(
        _define_smiyc("smiyc_obstacle|dataset_ObstacleTrack|smiyc/dataset_ObstacleTrack|RoadObsticle21", 30),
        find_exclusions=_find_unscored_obstacles,
    ),
    "fishyscapes_lost_and_found": _define_anomaly_set(
        "fishyscapes_lost_and_found|FS_LostFound_full",
        "https://fishyscapes.com/dataset (the labels, and a link to Lost and Found for the images)",
        100,
        Layout(
            FilePattern("leftImg8bit", "(?:.*/)?(.+)_leftImg8bit"),
            FilePattern(".", r"(?:.*/)?\d{4}_(.+)_labels"),
            ids.ANOMALY_IDS,
            labeled_only=True,
        ),
    ),
}
