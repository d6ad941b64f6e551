"""Decoded pixels, against Pillow's."""

import io
import struct
import zlib

import numpy as np
import pytest
from pictures import draw, oriented, process, save
from PIL import Image, ImageOps

PICTURE = draw(37, 26)
WITH_ALPHA = Image.merge("RGBA", [*PICTURE.split(), draw(37, 26, seed=1).convert("L")])
# The first column and row of each of an interlaced PNG's passes, and the steps from them.
PASSES = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
PASSES += [(0, 1, 1, 2)]


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png_of(values, interlaced=False, size=None, before=b"", surplus=0, after=b""):
    """What Pillow cannot write. `values` is [height][width][channels], of one or two bytes."""
    height, width, channels = values.shape
    passes = PASSES if interlaced else [(0, 0, 1, 1)]
    rows = [row for x, y, across, down in passes for row in values[y::down, x::across] if row.size]
    data = b"".join(b"\0" + row.astype(row.dtype.newbyteorder(">")).tobytes() for row in rows)
    form = [8 * values.itemsize, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, interlaced]
    header = chunk(b"IHDR", struct.pack(">II5B", *(size or (width, height)), *form))
    pixels = chunk(b"IDAT", zlib.compress(data + bytes(surplus), 1))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + chunk(b"IEND", b"")


def deep(channels):
    return np.random.default_rng(0).integers(1 << 16, size=(26, 37, channels), dtype=np.uint16)


FILES = {
    **{f"PNG {mode}": save(PICTURE.convert(mode)) for mode in ["1", "L", "P", "RGB"]},
    **{f"PNG {mode}": save(WITH_ALPHA.convert(mode)) for mode in ["LA", "RGBA"]},
    "PNG of four colours": save(PICTURE.quantize(4), bits=2),
    "PNG with a clear colour": save(PICTURE.convert("P"), transparency=3),
    "PNG with a clear grey": save(PICTURE.convert("L"), transparency=3),
    "PNG with a clear black": save(PICTURE.convert("1"), transparency=0),
    "PNG with a clear 16-bit colour": png_of(deep(3), before=chunk(b"tRNS", bytes(6))),
    "PNG with bytes to spare": png_of(np.asarray(PICTURE), surplus=1000),
    "PNG with more after it": save(PICTURE) + b"a film",
    "PNG interlaced": png_of(np.asarray(PICTURE), interlaced=True),
    "PNG with a gamma": png_of(np.asarray(PICTURE), before=chunk(b"gAMA", b"\0\1\x86\xa0")),
    **{f"PNG of {count} 16-bit channels": png_of(deep(count)) for count in (2, 3, 4)},
    **{f"JPEG {mode}": save(PICTURE.convert(mode), "JPEG") for mode in ["L", "RGB"]},
    "JPEG CMYK": save(Image.merge("CMYK", WITH_ALPHA.split()), "JPEG"),
    "JPEG 4:4:4": save(PICTURE, "JPEG", subsampling=0),
    "JPEG progressive": save(PICTURE, "JPEG", progressive=True),
    "JPEG progressive CMYK": save(PICTURE.convert("CMYK"), "JPEG", progressive=True),
    "JPEG with more after it": save(PICTURE, "JPEG") + b"a film",
    "WebP": save(PICTURE, "WEBP"),
    "WebP lossless": save(PICTURE, "WEBP", lossless=True),
    "WebP with alpha": save(WITH_ALPHA, "WEBP"),
    **{f"JPEG turned {n}": save(PICTURE, "JPEG", exif=oriented(n)) for n in range(10)},
    "JPEG turned, big-endian": save(PICTURE, "JPEG", exif=oriented(6, ">"), xmp=b"<x/>"),
    "PNG turned": save(PICTURE, exif=oriented(8)),
    "PNG turned after its pixels": png_of(deep(3), after=chunk(b"eXIf", oriented(6).tobytes()[6:])),
    "WebP turned": save(PICTURE, "WEBP", exif=oriented(5)),
}


def test_pixels_are_pillows():
    for (name, file), tiles in zip(FILES.items(), process(FILES.values())):
        assert tiles.error is None, name
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
        assert np.array_equal(tiles.pixels[0], np.asarray(expected)[..., :3]), name


def test_16_bit_grey_is_scaled():
    """Pillow clips it instead, which turns nearly every pixel white."""
    [tiles] = process([png_of(deep(1))])
    assert np.array_equal(tiles.pixels[0], (deep(1) >> 8).repeat(3, axis=2))


@pytest.mark.parametrize("name", ["PNG RGB", "JPEG turned 6", "JPEG progressive", "WebP"])
def test_a_file_is_refused_wherever_it_is_cut(name):
    file = FILES[name]
    for length, tiles in enumerate(process([file[:end] for end in range(12, len(file))]), 12):
        assert "the file is cut off" in (tiles.error or ""), length


@pytest.mark.parametrize("interlaced", [False, True])
def test_a_png_is_unpacked_to_its_last_row_and_no_further(interlaced):
    """A long row is read after all the others. The zeros could as well be gigabytes."""
    for size in (1, 1), (2, 3), (5, 4), (9000, 1), (9000, 2), (9000, 3):
        pixels = np.asarray(draw(*size))
        whole, swollen = process([png_of(pixels, interlaced, surplus=n) for n in (0, 4 << 20)])
        assert np.array_equal(whole.pixels[0], pixels), size
        assert swollen.error == "PNG: the file holds more data than its pixels need", size


def with_scans_repeated(file, count):
    return file[:-2] + file[file.rindex(b"\xff\xda") : -2] * count + file[-2:]


def damaged(file, place):
    return file[:place] + bytes(byte ^ 0xFF for byte in file[place : place + 8]) + file[place + 8 :]


def test_refusals():
    progressive = save(Image.new("L", (8, 8)), "JPEG", progressive=True)
    film = save(PICTURE, "WEBP", save_all=True, append_images=[WITH_ALPHA])
    cases = {
        save(PICTURE, "GIF"): "not a PNG, a JPEG or a WebP",
        b"": "the data is empty",
        png_of(deep(1), size=(2**31 - 1, 1)): "2147483647 x 1 pixels, and a side may have 32768",
        png_of(deep(1), size=(0, 1)): "PNG: Invalid IHDR",
        png_of(deep(1), size=(37, 27)): "PNG: Not enough image data",
        damaged(FILES["PNG RGB"], 1000): "PNG: ",
        FILES["JPEG RGB"][:-200] + b"\xff\xd9": "JPEG: the file is cut off",
        with_scans_repeated(progressive, 50): "JPEG: the file has over 48 scans",
        damaged(FILES["WebP"], 20): "WebP: the header is damaged",
        film: "WebP: an animation is not supported",
    }
    for message, tiles in zip(cases.values(), process(cases)):
        assert message in (tiles.error or "")


def test_what_lies_beside_the_pixels_is_passed_over():
    """Unpacked or kept, these extras would cost far more than the files suggest."""
    text = chunk(b"zTXt", b"key\0\0" + zlib.compress(bytes(7 << 20)))
    markers = b"\xff\xe1\0\2" * 500_000
    jpeg = FILES["JPEG RGB"]
    files = [png_of(np.asarray(PICTURE), before=text * 500), jpeg[:2] + markers + jpeg[2:]]
    for plain, padded in zip(process([FILES["PNG RGB"], jpeg]), process(files)):
        assert np.array_equal(plain.pixels[0], padded.pixels[0])
