"""Lossless decoding of the PNG images of one problem."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import deflate
import numpy as np
from imagecodecs import PngError, png_decode
from numpy.typing import NDArray

from pipeline.errors import InvalidProblemError
from pipeline.problem import PANELS, Pixels
from pipeline.sources.npz import check_size

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PREFIX = _SIGNATURE + b"\0\0\0\x0dIHDR"  # every PNG starts with these bytes, followed by its width and height
_DIMENSIONS = struct.Struct(">II")
_GRAYSCALE_8_BIT = bytes([8, 0, 0, 0, 0])  # IHDR: bit depth, color type, compression, filter and interlace methods
_IDAT_DATA = slice(41, -16)  # in a file whose only chunks are IHDR, IDAT and IEND
_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
_ZLIB_HEADER = b"\x78\x01"
_FINAL_BLOCK = b"\x01\0\0\xff\xff"  # an empty stored deflate block that ends the stream
_MAX_BLOCK_BYTES = 0xFFFF  # of a stored deflate block; it holds a square image of up to 255 px
# Filters treat the scanline above an image as zeros, so in the first scanline Up (2) equals None (0) and Paeth (4)
# equals Sub (1), which do not read the preceding image. Average (3) has no such equivalent.
_FIRST_SCANLINE_FILTERS = {0: 0, 1: 1, 2: 0, 4: 1}


def _build_chunk(chunk_type: bytes, *parts: bytes | bytearray) -> list[bytes | bytearray]:
    """Return a chunk in parts, so that its data is copied only once, by the caller's join."""
    checksum = deflate.crc32(chunk_type)
    for part in parts:
        checksum = deflate.crc32(part, checksum)
    return [sum(map(len, parts)).to_bytes(4), chunk_type, *parts, checksum.to_bytes(4)]


@lru_cache(maxsize=8)
def _build_header(width: int, height: int) -> bytes:
    return b"".join([_SIGNATURE, *_build_chunk(b"IHDR", _DIMENSIONS.pack(width, height), _GRAYSCALE_8_BIT)])


def _has_one_valid_chunk(image: bytes, header: bytes) -> bool:
    """Return whether `image` is exactly `header`, one IDAT chunk with a correct CRC, and IEND."""
    chunk = memoryview(image)[len(header) + 4 : -4 - len(_END_CHUNK)]  # the type and data, which the CRC covers
    return (
        len(chunk) > 4
        and image.startswith(header + (len(chunk) - 4).to_bytes(4) + b"IDAT")
        and image.endswith(deflate.crc32(chunk).to_bytes(4) + _END_CHUNK)
    )


def _build_uncompressed_png(scanlines: Sequence[bytearray], width: int, height: int) -> bytes:
    """Stack each image's filtered `scanlines` into one PNG, with one stored deflate block per image."""
    block_bytes = (1 + width) * height
    block_header = struct.pack("<BHH", 0, block_bytes, block_bytes ^ _MAX_BLOCK_BYTES)
    parts: list[bytes | bytearray] = [_ZLIB_HEADER]
    checksum = deflate.adler32(b"")
    for data in scanlines:
        parts += (block_header, data)
        checksum = deflate.adler32(data, checksum)
    chunk = _build_chunk(b"IDAT", *parts, _FINAL_BLOCK, checksum.to_bytes(4))
    return b"".join([_build_header(width, len(scanlines) * height), *chunk, _END_CHUNK])


def _read_dimensions(image: bytes) -> tuple[int, int]:
    """Return (width, height). Reject an oversized `image` before it is decompressed."""
    if not image.startswith(_PREFIX) or len(image) < len(_PREFIX) + _DIMENSIONS.size:
        raise InvalidProblemError(f"a panel image ({len(image):,} bytes) is corrupt or not a PNG: no PNG header")
    width, height = _DIMENSIONS.unpack_from(image, len(_PREFIX))
    check_size(width * height * PANELS, "a panel image")
    return width, height


def _decode_image(image: bytes) -> NDArray[Any]:
    """Decode `image`, a PNG of any color type, to grayscale `[H, W]`. An alpha channel is ignored."""
    _read_dimensions(image)
    try:
        pixels = png_decode(image)
    except (PngError, ValueError) as error:
        raise InvalidProblemError(f"a panel image is corrupt or not a PNG ({error})") from None
    if pixels.ndim == 2:
        return pixels
    if pixels.shape[2] >= 3 and (pixels[..., 1:3] != pixels[..., :1]).any():
        raise InvalidProblemError("a panel image has unequal RGB channels; only grayscale can be packed losslessly")
    return pixels[..., 0]


def _decode_concatenated(images: Sequence[bytes]) -> Pixels | None:
    """Decode to `[16, H, W]`, or return None unless all `images` are small, valid 8-bit grayscale PNGs of one IDAT.

    libdeflate inflates each image, and libpng unfilters all scanlines as one uncompressed image. In CPU ms per PGM
    problem, this takes 0.75, against 0.95 for 16 calls of `png_decode`, 1.4 for OpenCV and 2.0 for Pillow.
    """
    width, height = _read_dimensions(images[0])
    header = _build_header(width, height)
    inflated_bytes = (1 + width) * height  # a scanline starts with its filter type
    if not 0 < inflated_bytes <= _MAX_BLOCK_BYTES or not all(_has_one_valid_chunk(image, header) for image in images):
        return None
    try:
        scanlines = [deflate.zlib_decompress(memoryview(image)[_IDAT_DATA], inflated_bytes) for image in images]
        for data in scanlines:
            if len(data) != inflated_bytes or data[0] not in _FIRST_SCANLINE_FILTERS:
                return None
            data[0] = _FIRST_SCANLINE_FILTERS[data[0]]
        pixels = png_decode(_build_uncompressed_png(scanlines, width, height))
    except (deflate.DeflateError, PngError, ValueError):
        return None
    return pixels.reshape(PANELS, height, width)


def decode_panels(images: Sequence[bytes]) -> NDArray[Any]:
    """Decode `images`, 16 PNGs of equal size, to `[16, H, W]`."""
    if len(images) == PANELS and (pixels := _decode_concatenated(images)) is not None:
        return pixels
    panels = [_decode_image(image) for image in images]
    shapes = sorted({panel.shape for panel in panels})
    if len(panels) != PANELS or len(shapes) != 1:
        raise InvalidProblemError(f"expected 8 panels and 8 choices of equal size, got {len(panels)}: {shapes}")
    return np.stack(panels)
