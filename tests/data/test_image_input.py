import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from dvdp.data.image_input import MAX_PIXELS, Picture, upright_size
from image_files import LINEAR_GREY, SRGB, SWAPPED
from small_runs import random_images


def decode(content, shape):
    return Picture.decode(content, shape).as_bytes(shape)


def saved(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def plain(mode, colour):
    return Image.new(mode, (8, 8), colour)


def palette():
    image = plain("P", 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(plain("1", 1)), (255, 255, 255)),
        (saved(plain("L", 77)), (77, 77, 77)),
        (saved(plain("LA", (0, 0))), (255, 255, 255)),
        (saved(palette()), (10, 20, 30)),
        (saved(palette(), transparency=1), (255, 255, 255)),
        (saved(plain("RGBA", (255, 0, 0, 128))), (255, 127, 127)),
        (saved(plain("CMYK", (0, 255, 255, 0)), "JPEG", quality=100), (255, 0, 0)),
        (saved(plain("I;16", 32896)), (128, 128, 128)),
        (saved(plain("I", 32896), "TIFF"), (128, 128, 128)),
        (saved(plain("F", 0.2), "TIFF"), (51, 51, 51)),
    ],
    ids=["1", "L", "LA", "P", "clear P", "RGBA", "CMYK", "16-bit", "32-bit", "float"],
)
def test_every_mode_becomes_rgb(content, colour):
    image = decode(content, (3, 4, 4))
    assert (image.shape, image.dtype) == ((3, 4, 4), np.uint8)
    assert (image.transpose(1, 2, 0) == colour).all()


def test_other_channel_counts():
    content = saved(plain("RGBA", (255, 0, 0, 255)))
    assert decode(content, (4, 8, 8))[:, 0, 0].tolist() == [255, 0, 0, 255]
    assert decode(content, (1, 8, 8))[:, 0, 0].tolist() == [76]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_exif_orientation_is_applied(kind):
    upright = np.zeros((256, 128, 3), np.uint8)
    upright[:128] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    image = decode(saved(Image.fromarray(np.rot90(upright)), kind, exif=exif), (3, 16, 8))
    assert image[:, :7].min() > 240
    assert image[:, 9:].max() < 15


def test_the_centre_is_cropped_and_not_squashed():
    wide = np.zeros((16, 64), np.uint8)
    wide[:, 20:44] = 200
    assert (decode(saved(Image.fromarray(wide)), (1, 8, 8)) == 200).all()


def test_shrinking_does_not_alias():
    stripes = np.tile(np.array([0, 254], np.uint8), (120, 60))
    image = decode(saved(Image.fromarray(stripes)), (1, 8, 8))
    assert (image[..., 1:-1] == 127).all()  # The filter is one-sided at the edges.


def png_header(side):
    content = bytearray(saved(plain("1", 0)))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16385, 100_000])
def test_an_image_past_the_limit_is_refused_by_its_header(side):
    with pytest.raises(ValueError, match=f"limit of {MAX_PIXELS:,} pixels"):
        decode(png_header(side), (3, 8, 8))


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_read():
    content = saved(Image.new("L", (16320, 12240), 90), "JPEG")
    assert (decode(content, (3, 8, 8)) == 90).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_colour_profile_is_converted_to_srgb(kind, mode):
    pixels = random_images(1)[0]
    image = Image.fromarray(pixels[..., [1, 0, 2]]).convert(mode)
    got = decode(saved(image, kind, icc_profile=SWAPPED, lossless=True), (3, 8, 8))
    np.testing.assert_allclose(got.transpose(1, 2, 0), pixels.astype(int), atol=1)


@pytest.mark.parametrize(("mode", "grey"), [("L", 51), ("I;16", 51 * 257)])
def test_a_grey_profile_is_too(mode, grey):
    picture = Picture.decode(saved(plain(mode, grey), icc_profile=LINEAR_GREY), (1, 8, 8))
    got = picture.as_floats((1, 8, 8), (0, 5 * grey))
    np.testing.assert_allclose((got + 1) / 2, 1.055 * 0.2 ** (1 / 2.4) - 0.055, atol=1 / 255)


@pytest.mark.parametrize("profile", [SRGB, LINEAR_GREY, b"junk"], ids=["sRGB", "grey", "junk"])
def test_srgb_and_unusable_profiles_change_nothing(profile):
    pixels = random_images(1)[0]
    got = decode(saved(Image.fromarray(pixels), icc_profile=profile), (3, 8, 8))
    np.testing.assert_array_equal(got.transpose(1, 2, 0), pixels)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_upright_size_is_that_of_the_decoded_image(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(Image.new("RGB", (12, 8)), kind, exif=exif)
    assert upright_size(content) == ((12, 8) if orientation > 4 else (8, 12))
    assert upright_size(content) == Picture.decode(content, (3, 8, 8)).image.size[::-1]
