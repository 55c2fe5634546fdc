"""EXIF orientation, against OpenCV's decoder."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from occ4d.datasets.readers.images import read_image
from occ4d.datasets.transforms.cameras import LoadImages
from occ4d.errors import Occ4dError
from occ4d.opencv import cv2


def write_image(path, orientation, size=(96, 64)):
    """Return the upright RGB pixels of a new file with a smooth, asymmetric image."""
    colours = np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(colours).resize(size).save(path, exif=exif, quality=98, subsampling=0)
    return cv2.imread(path, cv2.IMREAD_COLOR)[..., ::-1].copy()


@pytest.mark.parametrize("path", ["image.jpg", "image.png"])
@pytest.mark.parametrize("orientation", range(9))
def test_orientation_is_applied(path, orientation):
    expected = write_image(path, orientation)
    pixels, scale = read_image(path, expected.shape[1::-1], 1)
    assert scale == 1
    np.testing.assert_allclose(pixels, expected, atol=2)


@pytest.mark.parametrize("size", [(256, 128), (257, 131)])
@pytest.mark.parametrize("orientation", [3, 6])
def test_a_reduced_file_equals_its_upright_array(orientation, size):
    upright, loader = write_image("image.jpg", orientation, size), LoadImages((32, 16))
    actual, expected = np.zeros((2, 16, 32, 3), np.uint8)
    np.testing.assert_allclose(loader.fit("image.jpg", actual), loader.fit(upright, expected))
    np.testing.assert_allclose(actual[1:-1, 1:-1], expected[1:-1, 1:-1], atol=4)


def test_a_calibration_of_the_unrotated_image_is_rejected():
    write_image("image.jpg", 6)
    with pytest.raises(Occ4dError, match=r"is 64 x 96.*EXIF orientation \(6\)"):
        read_image("image.jpg", (96, 64), 1)
