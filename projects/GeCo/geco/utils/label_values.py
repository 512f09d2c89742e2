"""The values of a label map: classes are 0 to 253, and two values are reserved."""

OUTLIER = 254  # an object of no known class
IGNORE = 255  # unlabeled, or padding

Color = tuple[int, int, int]  # RGB
