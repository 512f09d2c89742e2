"""Polygons of each annotation format, compared with the rasterizer that defines the format."""

import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as rle

from annotation_builders import make_coco_document, read_first_label, write_file, write_polygons
from geco.data import open_dataset
from geco.errors import GeCoError

SIZE = (70, 90)


def read_mask(root, annotation_format, polygons, size=SIZE):
    return read_first_label(write_polygons(root, annotation_format, polygons, size)) == "crack"


def make_jagged_polygon(vertex_count, min_radius, max_radius):
    angles = np.linspace(0, 2 * np.pi, vertex_count)
    radii = np.random.default_rng(0).uniform(min_radius, max_radius, (vertex_count, 1))
    return 35 + radii * np.column_stack([np.cos(angles), np.sin(angles)])


def fill_with_opencv(points, size=SIZE):
    return cv2.fillPoly(np.zeros(size, np.uint8), [np.int32(points)], 1)


def fill_with_pycocotools(points):
    return rle.decode(rle.frPyObjects([points.ravel()], *SIZE))[..., 0]


@pytest.mark.parametrize("thickness", [1, 2, 5])
def test_yolo_contours_restore_the_traced_mask(tmp_path, thickness):
    expected = np.zeros(SIZE, np.uint8)
    cv2.polylines(expected, [np.int32([[4, 9], [40, 14], [47, 60], [89, 69]])], False, 1, thickness)
    expected[3:6, 70:73] = 1
    contours, _ = cv2.findContours(expected, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    actual = read_mask(tmp_path, "yolo", [contour[:, 0] for contour in contours])
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("overhang", [0, 20])
def test_yolo_polygons_equal_fillpoly(tmp_path, overhang, seed):
    points = np.random.default_rng(seed).integers(0, np.add(SIZE[::-1], overhang), (9, 2)) + 0.7
    np.testing.assert_array_equal(read_mask(tmp_path, "yolo", [points]), fill_with_opencv(points))


@pytest.mark.parametrize("annotation_format", ["coco", "labelme", "yolo"])
@pytest.mark.parametrize(
    "points",
    [
        [[5, 10], [80, 10], [80, 60], [80, 10]],
        [[5, 10], [45, 14], [85, 18]],
        [[20.1, 30.1], [20.3, 30.1], [20.3, 30.3]],
    ],
    ids=["corner", "shallow line", "subpixel"],
)
def test_a_polygon_without_area_is_drawn_as_a_line(tmp_path, annotation_format, points):
    actual, expected = read_mask(tmp_path, annotation_format, [points]), fill_with_opencv(points)
    assert actual[expected == 1].all() and actual.sum() <= 1.2 * expected.sum()


def test_coco_contours_of_one_and_two_points_are_drawn(tmp_path):
    actual = read_mask(tmp_path, "coco", [[[3, 4]], [[10, 20], [50, 20]]])
    assert actual[4, 3] and actual[20, 10:51].all() and actual.sum() == 42


def test_a_thin_part_of_a_coco_annotation_is_drawn(tmp_path):
    write_polygons(tmp_path, "coco", [], SIZE)
    parts = [[0, 0, 40, 0, 40, 40, 0, 40], [10, 60, 30, 60, 50, 60]]
    write_file(tmp_path / "result.json", make_coco_document([parts], SIZE))
    assert (read_first_label(tmp_path) == "crack").sum() == 40 * 40 + 41


def test_a_coco_polygon_one_pixel_wide_is_not_widened(tmp_path):
    assert read_mask(tmp_path, "coco", [[[5, 9], [55, 9], [55, 10], [5, 10]]]).sum() == 50


def test_normalized_coco_polygons_are_rejected(tmp_path):
    with pytest.raises(GeCoError, match=r"result\.json.*in pixels"):
        open_dataset(write_polygons(tmp_path, "coco", [[[0.1, 0.1], [0.9, 0.1], [0.9, 0.9]]], SIZE))


def test_labelme_shapes_equal_pillow(tmp_path):
    polygons = np.random.default_rng(0).uniform(-9, 9, (12, 4, 2)) + np.arange(12)[:, None, None] * 8
    expected = Image.new("L", SIZE[::-1])
    for points in polygons:
        ImageDraw.Draw(expected).polygon(points.ravel().tolist(), fill=1, outline=1)
    np.testing.assert_array_equal(read_mask(tmp_path, "labelme", polygons), expected)


def test_a_long_labelme_polygon_avoids_the_quadratic_fill(tmp_path, monkeypatch):
    points = make_jagged_polygon(20_000, 20, 30)
    monkeypatch.delattr(ImageDraw.ImageDraw, "polygon")
    np.testing.assert_array_equal(read_mask(tmp_path, "labelme", [points]), fill_with_opencv(points))


def test_a_polygon_that_is_filled_in_halves_equals_pycocotools(tmp_path):
    points = make_jagged_polygon(25_000, 10, 320)  # a perimeter of over 2 million pixels
    actual = read_mask(tmp_path, "coco", [points])
    np.testing.assert_array_equal(actual, fill_with_pycocotools(points))


def test_a_small_shape_allocates_no_full_size_mask(tmp_path):
    size = (1000, 1000)
    triangles = [np.add([[0, 0], [9, 0], [9, 9]], offset) for offset in range(0, 900, 100)]
    dataset = open_dataset(write_polygons(tmp_path, "labelme", triangles, size))
    tracemalloc.start()
    dataset.rasterize_shapes(dataset.records[0], size)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < size[0] * size[1] / 2
