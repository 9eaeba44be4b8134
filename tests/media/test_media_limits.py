"""Oversized media are refused before they are allocated. Each load runs in a child process, under a memory cap."""

import json
import struct
import subprocess
import sys
import zlib

import av
import pytest
from PIL import Image

from samples import encoded, noise, png, write_video

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

CHILD = r"""
import json, re, resource, sys
from pathlib import Path
from reelrl.config.schema import DataSettings
from reelrl.errors import InputError
from reelrl.media import decoders, load_media
from reelrl.types import MediaOptions, MediaRef, Question

def status(name):
    return int(re.search(name + r":\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

decoders.call = lambda function, arguments, *_: (function(*arguments), 0)  # here, where the memory is measured
resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + 2**30,) * 2)
before, results = status("VmRSS"), []
for kind, path, options in json.loads(sys.argv[1]):
    question = Question("q", "test", (), (MediaRef(kind, Path(path), MediaOptions(**options)),), None)
    try:
        outcome = list(load_media(question, DataSettings())[0].frames[0].size)
    except InputError as error:
        outcome = str(error)
    results.append([outcome, (status("VmHWM") - before) / 1e6])
print(json.dumps(results))
"""


def load_in_child(folder, *cases):
    """Load each (kind, content, options), and return its size or error with the rise in peak memory, in MB."""
    for i, (_, content, _) in enumerate(cases):
        (folder / str(i)).write_bytes(content)
    listed = [(kind, str(folder / str(i)), options) for i, (kind, _, options) in enumerate(cases)]
    child = subprocess.run([sys.executable, "-c", CHILD, json.dumps(listed)], capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, "")
    return json.loads(child.stdout)


def blank_png(width, height):
    return png((width, height), 1, 0, (b"IDAT", zlib.compress(bytes((1 + -(-width // 8)) * height), 1)))


def test_oversized_images_are_refused(tmp_path):
    bomb = blank_png(16000, 16000)
    jpeg, gif = encoded(noise(16, 16), "JPEG"), encoded(Image.new("P", (1, 1)), "GIF", disposal=2)
    animation = (
        (b"acTL", struct.pack(">II", 2, 0)),
        (b"fcTL", struct.pack(">5I2H2B", 0, 16000, 16000, 0, 0, 1, 1, 1, 0)),
    )
    contents = [
        bomb,
        png((16000, 16000), 8, 6, *animation, (b"IDAT", b"")),
        jpeg.replace(b"\x08\0\x10\0\x10", b"\x08\xf0\0\xf0\0"),
        gif.replace(b",\0\0\0\0\1\0\1\0", b",\0\0\0\0\xff\xff\xff\xff"),  # a huge frame on a screen of one pixel
        struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(bomb), 22) + bomb,  # an icon that claims 16x16
    ]
    cases = [("image", content, {}) for content in contents]
    cases.append(("image", jpeg, {"resized_width": 10**5, "resized_height": 10**5}))
    for message, megabytes in load_in_child(tmp_path, *cases):
        assert "data.image.limit_pixels" in message and megabytes < 50, message


@pytest.mark.slow
def test_oversized_videos_are_refused(tmp_path):
    def claiming(name, codec, size):
        """Return a small frame in a container whose header claims this size."""
        small = write_video(tmp_path / f"small-{name}", [noise(64, 64)], [0], codec)
        with av.open(str(small)) as source, av.open(str(tmp_path / name), "w") as output:
            stream = output.add_stream_from_template(source.streams.video[0])
            stream.width, stream.height = size
            packet = next(source.demux())
            packet.stream = stream
            output.mux(packet)
        return (tmp_path / name).read_bytes()

    vp8 = claiming("vp8.webm", "libvpx", (64, 64))
    contents = [
        claiming("ffv1.mkv", "ffv1", (16000, 16000)),
        claiming("over-8k.mkv", "ffv1", (8192, 4322)),
        vp8.replace(b"\x9d\x01\x2a\x40\0\x40\0", b"\x9d\x01\x2a\x80\x3e\x80\x3e"),  # the frame itself is 16000x16000
        blank_png(16000, 16000),
        encoded(noise(16, 16), "WEBP").replace(b"\x9d\x01\x2a\x10\0\x10\0", b"\x9d\x01\x2a\x80\x3e\x80\x3e"),
    ]
    cases = [("video", content, {}) for content in contents]
    cases.append(("video", vp8, {"resized_width": 10**5, "resized_height": 10**5}))
    for message, megabytes in load_in_child(tmp_path, *cases):
        assert "data.video.limit_pixels" in message and megabytes < 100, message


@pytest.mark.slow
def test_what_is_within_the_limit_takes_little_memory(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    resized, strip, photo = load_in_child(
        tmp_path,
        ("image", encoded(noise(16, 16)), {"resized_width": 15000, "resized_height": 15000}),
        ("image", blank_png(1_000_000, 2), {}),
        ("image", encoded(Image.new("RGBA", (6000, 4000)), exif=exif, compress_level=1), {}),
    )
    assert resized[0] == [1024, 1024] and strip[0][0] <= 10240 and strip[1] < 80
    assert photo[0] == [4000, 6000] and photo[1] < 2.6 * 96  # one copy is 96 MB
