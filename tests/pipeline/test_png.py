"""Both PNG decoding paths return the encoded pixels, or reject the image."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from pipeline.errors import InvalidProblemError
from pipeline.sources import png
from tests import factories

PANELS = factories.create_panels(0, 16)


def encode_image(pixels, mode="L", image_format="PNG", **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(stream, image_format, **options)
    return stream.getvalue()


def build_png(width, height, *idat_chunks, interlace=0):
    header = struct.pack(">II5B", width, height, 8, 0, 0, 0, interlace)
    chunks = [b"IHDR" + header, *(b"IDAT" + data for data in idat_chunks), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


@pytest.mark.parametrize("first_filter", range(5))
def test_concatenated_decoding_matches_pillow_for_every_filter(first_filter, monkeypatch):
    rng = np.random.default_rng(first_filter)
    scanlines = rng.integers(256, size=(16, 11, 1 + 13), dtype=np.uint8)
    scanlines[:, :, 0] = rng.integers(5, size=(16, 11))
    scanlines[:, 0, 0] = first_filter
    images = [build_png(13, 11, zlib.compress(data.tobytes())) for data in scanlines]
    if first_filter != 3:  # Average in the first scanline requires the general path
        monkeypatch.setattr(png, "_decode_image", lambda image: pytest.fail("the general path was used"))
    expected = [np.asarray(Image.open(io.BytesIO(image))) for image in images]
    assert np.array_equal(png.decode_panels(images), expected)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("L", {"dpi": (72, 72)}),
        ("L", {"transparency": 7}),
        *((mode, {}) for mode in ("LA", "P", "RGB", "RGBA", "I;16")),
    ],
)
def test_decode_panels_reads_grayscale_from_every_color_type(mode, options):
    assert np.array_equal(png.decode_panels([encode_image(panel, mode, **options) for panel in PANELS]), PANELS)


@pytest.mark.parametrize("side", [254, 255, 256])
def test_decode_panels_reads_sizes_around_stored_block_limit(side):
    panels = factories.create_panels(0, 256)[:, :side, :side]
    assert np.array_equal(png.decode_panels([encode_image(panel) for panel in panels]), panels)


def test_decode_panels_reads_one_bit_interlaced_and_multi_chunk_images():
    binary = (PANELS > 127).astype(np.uint8) * 255
    assert np.array_equal(png.decode_panels([encode_image(panel, "1") for panel in binary]), binary)

    stream = zlib.compress(b"".join(b"\0" + row.tobytes() for row in PANELS[0]))
    assert (png.decode_panels([build_png(16, 16, stream[:20], stream[20:])] * 16) == PANELS[0]).all()

    adam7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    rows = [row for top, left, down, right in adam7 for row in PANELS[0][top::down, left::right]]
    stream = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    assert (png.decode_panels([build_png(16, 16, stream, interlace=1)] * 16) == PANELS[0]).all()


@pytest.mark.parametrize("index", [0, 15])
@pytest.mark.parametrize(
    ("image", "expected"),
    [
        pytest.param(encode_image(PANELS[:3].transpose(1, 2, 0), "RGB"), "unequal RGB channels", id="color"),
        pytest.param(encode_image(PANELS[0], image_format="JPEG"), "not a PNG", id="jpeg"),
        pytest.param(b"", "not a PNG", id="empty"),
        pytest.param(encode_image(PANELS[0][:8]), "of equal size", id="other size"),
        pytest.param(build_png(50_000, 50_000, b""), "the limit for a problem", id="oversized"),
        pytest.param(build_png(0, 16, zlib.compress(bytes(16))), "corrupt", id="zero width"),
        pytest.param(build_png(16, 16, zlib.compress(bytes(17 * 15))), "corrupt", id="missing scanline"),
        pytest.param(build_png(16, 16, zlib.compress(b"\5" * 17 * 16)), "corrupt", id="unknown filter"),
        pytest.param(build_png(16, 16, b"not zlib data"), "corrupt", id="invalid stream"),
    ],
)
def test_decode_panels_rejects_invalid_image(image, expected, index):
    images = [encode_image(panel) for panel in PANELS]
    images[index] = image
    with pytest.raises(InvalidProblemError, match=expected):
        png.decode_panels(images)


@pytest.mark.parametrize("count", [0, 15, 17])
def test_decode_panels_rejects_wrong_image_count(count):
    with pytest.raises(InvalidProblemError, match="8 panels and 8 choices"):
        png.decode_panels([encode_image(PANELS[0])] * count)


def test_decode_panels_rejects_bit_flip_or_truncation_before_end_chunk():
    first, *other_images = (encode_image(panel) for panel in PANELS)
    for offset in range(len(first) - 12):
        flipped = first[:offset] + bytes([first[offset] ^ 1 << offset % 8]) + first[offset + 1 :]
        for image in (flipped, first[:offset]):
            with pytest.raises(InvalidProblemError):
                png.decode_panels([image, *other_images])
