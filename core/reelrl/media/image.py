"""Decode an image to the pixels that a viewer would show."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial

from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.ExifTags import Base

from reelrl.errors import InputError, brief
from reelrl.media.colour import to_rgb
from reelrl.media.geometry import Size, check_size, resize, square_pixels
from reelrl.media.source import REMEDY, Source, name_of, open_source, read_head, unreadable_error

ORIENTATION = "applied_orientation"  # the key in an image's `info` of the EXIF tag that made it upright
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

# Pillow calls this hook before it allocates, also for a frame or an icon that is larger than its file's header says.
# Its own limit is one number for the whole process, so the hook asks for the limit of the read in progress instead.
_size_check: ContextVar[Callable[[Size], None]] = ContextVar("guard", default=lambda size: None)
Image._decompression_bomb_check = lambda size, *_, **__: _size_check.get()(size)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")  # remarks on broken EXIF


def read_image(source: Source, limit_pixels: int, kind: str = "image") -> Image.Image:
    """Decode an image, or an animation's first frame, to upright sRGB. `kind` names the limit's setting in errors."""
    with open_image(source, limit_pixels, kind) as image:
        size = square_pixels(image.size, _pixel_aspect(image))
        _size_check.get()(size)
        rgb, orientation = to_rgb(image), _exif_orientation(image)
    rgb = resize(rgb, size)
    rgb.info[ORIENTATION] = orientation
    return rgb.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else rgb


@contextmanager
def open_image(source: Source, limit_pixels: int, kind: str) -> Iterator[ImageFile.ImageFile]:
    """Open an image with Pillow under a pixel limit. Decoding errors are raised as InputError."""
    name = name_of(source, kind)
    head = read_head(source, name)
    is_heif = head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS and b"avif" not in head[:64]
    if is_heif and not _register_heif():
        raise InputError(f"{name} is a HEIC image; run `pip install pillow-heif`, or convert it to JPEG")
    token = _size_check.set(partial(check_size, limit_pixels=limit_pixels, name=name, kind=kind))
    try:
        with open_source(source, name) as file:
            image = Image.open(file)
            try:
                check_size(image.size, limit_pixels, name, kind)
                if image.format == "EPS":  # Pillow would run it, with Ghostscript
                    raise InputError(f"{name} is a PostScript program; convert it to PNG")
                yield image
            finally:
                image.close()  # frees the pixels, which `with` does not
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise unreadable_error(head, name, "is not in a known image format") from error
    except Exception as error:  # Pillow's decoders raise many kinds on bad bytes
        raise InputError(f"{name} can't be decoded ({brief(error)}); {REMEDY}") from error
    finally:
        _size_check.reset(token)


@cache
def _register_heif() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


def _exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that is still to be applied after loading. TIFF and HEIC apply theirs on load."""
    try:
        return int(tag) if (tag := image.getexif().get(Base.Orientation, 1)) in _UPRIGHT else 1
    except Exception:  # viewers show a picture whose EXIF is broken
        return 1


def _pixel_aspect(image: Image.Image) -> float:
    """Return the pixel aspect ratio from a TIFF's resolution. Browsers ignore the densities of other formats."""
    tags = getattr(image, "tag_v2", {})
    across, down = tags.get(Base.XResolution), tags.get(Base.YResolution)
    if tags.get(Base.Orientation) in (5, 6, 7, 8):
        across, down = down, across
    return float(down) / float(across) if across and down else 1
