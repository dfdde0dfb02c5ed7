"""Separates an image file's pixels from its metadata.

A browser shows an image whose metadata is damaged or huge, and Pillow refuses it.
"""

import contextlib
import re

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
JPEG_SIGNATURE = b"\xff\xd8\xff"
# A file with more chunks or segments than this has the rest left as it is.
MAX_SEGMENTS = 100_000

_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
_JPEG_SCAN, _JPEG_COMMENT, _JPEG_APPLICATIONS = 0xDA, 0xFE, range(0xE0, 0xF0)
_ADOBE_SEGMENT_BYTES = 12
_ORIENTATION_TAG = 0x0112
_AVIF_EXIF_ITEM = re.compile(rb"(infe.{8})Exif", re.DOTALL)
_JPEG_MARKER = re.compile(rb"\xff[^\xff\0]..", re.DOTALL)


def split_metadata(data: bytes) -> tuple[bytes, bytes]:
    """The file without its metadata, and its EXIF block. WebP, GIF and BMP need no help."""
    if data[4:8] == b"ftyp":
        # AVIF keeps its orientation elsewhere. An item of an unknown type is skipped.
        return _AVIF_EXIF_ITEM.sub(rb"\1skip", data, count=1), b""
    if data.startswith(PNG_SIGNATURE):
        return _split_png(data)
    return _split_jpeg(data) if data.startswith(JPEG_SIGNATURE) else (data, b"")


def read_orientation(exif: bytes) -> int:
    """EXIF's orientation, from 1 for upright to 8. Metadata that cannot be read says upright."""
    from PIL import Image

    with contextlib.suppress(Exception):  # Pillow's parser raises errors of many kinds
        (tags := Image.Exif()).load(exif)
        if (orientation := int(tags[_ORIENTATION_TAG])) in range(1, 9):
            return orientation
    return 1


def _split_png(data: bytes) -> tuple[bytes, bytes]:
    kept, exif, start = [PNG_SIGNATURE], b"", len(PNG_SIGNATURE)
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
    kept, exif, start = [data[:2]], b"", 2
    for _ in range(MAX_SEGMENTS):
        if (found := _JPEG_MARKER.search(data, start)) is None:
            break
        header, start = found[0], found.start()
        if header[1] == _JPEG_SCAN:
            break
        marker, end = header[1], start + 2 + max(2, int.from_bytes(header[2:]))
        body = data[start + 4 : end]
        # Adobe's segment says in which colour space the samples are.
        is_adobes = body.startswith(b"Adobe") and len(body) >= _ADOBE_SEGMENT_BYTES
        if is_adobes or not (marker in _JPEG_APPLICATIONS or marker == _JPEG_COMMENT):
            kept.append(data[start:end])
        elif body.startswith(b"Exif\0\0") and not exif:
            exif = body
        start = end
    # Some cameras leave out the closing marker. A second one does no harm.
    return b"".join([*kept, data[start:], b"\xff\xd9"]), exif
