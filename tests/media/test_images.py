"""Test that images decode to upright, opaque, 8-bit sRGB pixels, as a viewer shows them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from reelrl.errors import InputError
from reelrl.media import colour, image
from samples import encoded, load_medium, noise, png

WHITE, BLACK = (255, 255, 255), (0, 0, 0)


def load(content, *settings, **options):
    (frame,) = load_medium("image", content, *settings, **options).frames
    assert frame.mode == "RGB" and not frame.info and not frame.getexif()
    return frame


def pixels(content):
    return list(load(content).get_flattened_data())


def corner():
    picture = Image.new("RGB", (64, 32), "blue")
    picture.paste("red", (0, 0, 16, 16))
    return picture


def assert_alike(shown, expected):
    assert shown.size == expected.size and np.abs(np.asarray(shown, int) - expected).mean() < 6


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, kind, orientation):
    tagged = corner()
    tagged.getexif()[0x0112] = orientation
    (tmp_path / "photo.dat").write_bytes(encoded(corner(), kind, exif=tagged.getexif().tobytes()))
    assert_alike(load(tmp_path / "photo.dat"), ImageOps.exif_transpose(tagged))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"])
def test_broken_exif_is_not_fatal(kind, exif):
    assert_alike(load(encoded(corner(), kind, exif=exif)), corner())


def test_a_phones_heic_is_upright():
    pytest.importorskip("pillow_heif").register_heif_opener()
    tagged = corner()
    tagged.getexif()[0x0112] = 6
    assert_alike(load(encoded(tagged, "HEIF", exif=tagged.getexif().tobytes())), corner().rotate(-90, expand=True))


def test_heic_without_its_library_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(image, "_register_heif", lambda: False)
    with pytest.raises(InputError, match=r"HEIC.*pip install pillow-heif"):
        load(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "TIFF"), ("LA", "TIFF")]
)
def test_alpha_goes_onto_white(mode, kind):
    ink = Image.new(mode, (3, 1))
    ink.putalpha(Image.frombytes("L", (3, 1), bytes([0, 128, 255])))
    assert pixels(encoded(ink, kind, lossless=True)) == [WHITE, (127, 127, 127), BLACK]


@pytest.mark.parametrize(("kind", "transparency"), [("PNG", 0), ("PNG", b"\0\xff\x80"), ("GIF", 0)])
def test_a_transparent_palette_entry_is_white(kind, transparency):
    ink = Image.frombytes("P", (2, 1), b"\0\1")
    ink.putpalette([1, 1, 1, 0, 0, 0, 9, 9, 9])
    assert pixels(encoded(ink, kind, transparency=transparency)) == [WHITE, BLACK]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key"),
    [
        (2, 0, b"\x40", b"\0\1"),
        (4, 0, b"\x50", b"\0\5"),
        (8, 0, b"\x55\0", b"\0\x55"),
        (16, 0, b"\x55\x01\0\0", b"\x55\x01"),
        (8, 2, b"\1\2\3\0\0\0", b"\0\1\0\2\0\3"),
        (16, 2, b"\1\0\2\0\3\0" + bytes(6), b"\1\0\2\0\3\0"),
        (16, 4, bytes(6) + b"\xff\xff", None),
        (16, 6, bytes(14) + b"\xff\xff", None),
    ],
)
def test_png_transparency_at_each_depth(depth, colour_type, row, key):
    chunks = [(b"tRNS", key)] if key else []
    assert pixels(png((2, 1), depth, colour_type, *chunks, (b"IDAT", zlib.compress(b"\0" + row)))) == [WHITE, BLACK]


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [
        ("PNG", "<u2", 65535),
        ("TIFF", "<u2", 65535),
        ("TIFF", ">u2", 65535),
        ("PPM", "<u2", 65535),
        ("TIFF", "i4", 255),
        ("TIFF", "i4", 65535),
        ("TIFF", "i4", 2**31 - 1),
        ("TIFF", "f4", 1),
        ("TIFF", "f4", 255),
        ("TIFF", "f4", 3000),
    ],
)
def test_deep_grey_keeps_its_levels(kind, dtype, white):
    ramp = Image.fromarray(np.linspace(0, white, 256).astype(dtype).reshape(16, 16))
    assert pixels(encoded(ramp, kind)) == [(level,) * 3 for level in range(256)]


def test_signed_and_missing_values():
    values = Image.fromarray(np.array([[-1, 1, np.nan, np.inf]], np.float32))
    assert pixels(encoded(values, "TIFF")) == [BLACK, WHITE, BLACK, WHITE]


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("YCbCr", "JPEG"), ("LAB", "TIFF")])
def test_colour_spaces(mode, kind):
    content = encoded(Image.new("RGB", (8, 8), (200, 120, 60)).convert(mode), kind)
    assert pixels(content)[0] == pytest.approx((200, 120, 60), abs=3)


def test_one_bit():
    assert pixels(encoded(Image.frombytes("1", (2, 1), b"\x80"))) == [WHITE, BLACK]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_an_embedded_profile_is_converted_to_srgb(mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    red = Image.new("RGB", (1, 1), "red").convert(mode)
    assert pixels(encoded(red, icc_profile=swapped))[0] == pytest.approx((0, 255, 0), abs=2)
    assert pixels(encoded(red, icc_profile=b"broken")) == [(255, 0, 0)]
    assert pixels(encoded(Image.new("L", (1, 1), 90), icc_profile=swapped)) == [(90, 90, 90)]


def test_strips_join_without_seams(monkeypatch):
    monkeypatch.setattr(colour, "STRIP_PIXELS", 100)
    assert load(encoded(noise(30, 31))) == noise(30, 31)


def test_a_fax_has_square_pixels_and_a_print_size_changes_nothing():
    assert load(encoded(corner(), "TIFF", dpi=(100, 200))).size == (128, 32)
    assert load(encoded(corner(), "JPEG", dpi=(100, 200))).size == (64, 32)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_an_animation_shows_its_first_frame(kind):
    assert_alike(load(encoded(corner(), kind, save_all=True, append_images=[noise(64, 32)])), corner())


def test_a_strip_is_padded_and_not_stretched():
    strip = load(encoded(Image.new("RGB", (2048, 9))))
    assert strip.size == (2048, 21) and ImageOps.invert(strip).getbbox() == (0, 6, 2048, 15)
    assert load(encoded(corner()), resized_width=2, resized_height=1000).size == (10, 1000)
    assert load(encoded(corner()), resized_width=20, resized_height=30).size == (20, 30)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP", "AVIF"])
def test_a_truncated_file_is_refused(kind):
    whole = encoded(noise(64, 64), kind)
    with pytest.raises(InputError, match=r"row 7: the embedded image .*; replace"):
        load(whole[: len(whole) * 7 // 10])


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (b"<html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (struct.pack("4i", 7, 7, 7, 7), "known image format"),
        (encoded(corner(), "EPS"), "PostScript"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_are_named_with_their_row(content, problem):
    with pytest.raises(InputError, match=f"row 7: .*{problem}"):
        load(content)


def test_the_limit_is_a_setting():
    assert load(encoded(corner()), "data.image.limit_pixels=2048").size == (64, 32)
    with pytest.raises(InputError, match=r"64x32.*data.image.limit_pixels"):
        load(encoded(corner()), "data.image.limit_pixels=2047")
