"""Separates an image file's pixels from its metadata.

Pillow refuses an image whose metadata is damaged or huge, although a browser would show it.
"""

import contextlib
import re

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
JPEG_SIGNATURE = b"\xff\xd8\xff"
# Chunks or segments beyond this many are left as they are.
MAX_SEGMENTS = 100_000

_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
_JPEG_SCAN, _JPEG_COMMENT, _JPEG_APPLICATIONS = 0xDA, 0xFE, range(0xE0, 0xF0)
_ADOBE_SEGMENT_BYTES = 12
_ORIENTATION_TAG = 0x0112
_AVIF_EXIF_ITEM = re.compile(rb"(infe.{8})Exif", re.DOTALL)
_JPEG_MARKER = re.compile(rb"\xff[^\xff\0]..", re.DOTALL)


def split_metadata(data: bytes) -> tuple[bytes, bytes]:
    """Return the file without its metadata, and its EXIF block. WebP, GIF and BMP are unchanged."""
    if data[4:8] == b"ftyp":
        # AVIF stores its orientation outside EXIF. The EXIF item gets an unknown type, which the
        # decoder skips.
        return _AVIF_EXIF_ITEM.sub(rb"\1skip", data, count=1), b""
    if data.startswith(PNG_SIGNATURE):
        return _split_png(data)
    if data.startswith(JPEG_SIGNATURE):
        return _split_jpeg(data)
    return data, b""


def read_orientation(exif: bytes) -> int:
    """Return the EXIF orientation, from 1 (upright) to 8. Unreadable metadata counts as upright."""
    from PIL import Image

    with contextlib.suppress(Exception):  # Pillow's parser raises errors of many kinds
        tags = Image.Exif()
        tags.load(exif)
        orientation = int(tags[_ORIENTATION_TAG])
        if 1 <= orientation <= 8:
            return orientation
    return 1


def _split_png(data: bytes) -> tuple[bytes, bytes]:
    kept = [PNG_SIGNATURE]
    exif = b""
    start = len(PNG_SIGNATURE)
    for _ in range(MAX_SEGMENTS):
        if start + 12 > len(data):
            break
        kind = data[start + 4 : start + 8]
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if kind in _PNG_PIXEL_CHUNKS:
            kept.append(data[start:end])
        elif kind == b"eXIf":
            exif = data[start + 8 : end - 4]
        start = end
    return b"".join([*kept, data[start:]]), exif


def _split_jpeg(data: bytes) -> tuple[bytes, bytes]:
    kept = [data[:2]]
    exif = b""
    start = 2
    for _ in range(MAX_SEGMENTS):
        if (found := _JPEG_MARKER.search(data, start)) is None:
            break
        header, start = found[0], found.start()
        marker = header[1]
        if marker == _JPEG_SCAN:
            break
        end = start + 2 + max(2, int.from_bytes(header[2:]))
        body = data[start + 4 : end]
        # Adobe's segment says in which colour space the samples are.
        is_adobe_segment = body.startswith(b"Adobe") and len(body) >= _ADOBE_SEGMENT_BYTES
        if is_adobe_segment or not (marker in _JPEG_APPLICATIONS or marker == _JPEG_COMMENT):
            kept.append(data[start:end])
        elif body.startswith(b"Exif\0\0") and not exif:
            exif = body
        start = end
    # Some cameras leave out the closing marker. A second one does no harm.
    return b"".join([*kept, data[start:], b"\xff\xd9"]), exif
