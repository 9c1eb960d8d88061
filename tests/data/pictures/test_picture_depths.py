import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tacticopt import InputError
from tests.data.pictures.files import opened

pytestmark = pytest.mark.filterwarnings("error")

RAMP = np.linspace(0, 1, 64).reshape(8, 8)
COLOURS = np.dstack([RAMP, RAMP.T, RAMP[::-1]])
STROKE = np.eye(8, dtype=bool)


def seen(folder):
    batches = opened(folder, dims=(1, 8, 8, 3)).fitted({})
    return {batch.names[0].partition(".")[0]: batch.inputs["x"][0] for batch in batches}


def assert_shows(found, wanted):
    np.testing.assert_allclose(found, np.broadcast_to(np.atleast_3d(wanted), (8, 8, 3)), atol=0.005)


def save(path, pixels, **options):
    Image.fromarray(pixels).save(path, **options)


# Pillow writes no colour of 16 bits.
def png(path, pixels):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    kind = {1: 0, 2: 4, 3: 2, 4: 6}[np.atleast_3d(pixels).shape[2]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBB3x", 8, 8, 16, kind)
    chunks = map(chunk, (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"))
    path.with_suffix(".png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def tiff(path, pixels, order="<", is_packed=False, planes=1):
    data = pixels.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if is_packed else data
    is_colour = pixels.ndim == 3
    tags = {256: 8, 257: 8, 258: 16, 259: 8 if is_packed else 1, 262: 1 + is_colour, 273: 200}
    tags |= {277: 1 + 2 * is_colour, 279: len(data), 284: planes}
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    head += b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    path.with_suffix(".tif").write_bytes(head.ljust(200, b"\0") + data)


def pnm(path, pixels, white=65535):
    head = f"P{3 + pixels.ndim} 8 8 {white}\n".encode()
    path.with_suffix(".pnm").write_bytes(head + pixels.astype(">u2").tobytes())


def plain_pnm(path, pixels):
    values = " ".join(map(str, pixels.astype(int).ravel()))
    path.with_suffix(".pnm").write_text(f"P{pixels.ndim} 8 8 65535\n# 1 2\n{values}\n")


WRITERS = {
    "png": png,
    "tiff": tiff,
    "big-endian tiff": lambda *given: tiff(*given, ">"),
    "compressed tiff": lambda *given: tiff(*given, ">", is_packed=True),
    "pnm": pnm,
    "plain pnm": plain_pnm,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("picture", [RAMP, COLOURS], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_folder_has_one_depth_so_a_dark_picture_stays_dark(tmp_path, write, picture, bits):
    write(tmp_path / "day", np.rint(picture * (2**bits - 1)))
    write(tmp_path / "night", np.rint(picture * (2**bits - 1) / 20))
    found = seen(tmp_path)
    assert_shows(found["day"], picture)
    assert_shows(found["night"], picture / 20)
    assert (f"taken to be {2**bits - 1:,}" in str(opened(tmp_path).notices)) == (bits < 16)


@pytest.mark.parametrize(
    ("dtype", "white"), [("f", 1), ("f", 255), ("f", 4095), ("i", 1023), ("i", 2**31 - 1)]
)
def test_32_bits_have_one_white_too(tmp_path, dtype, white):
    save(tmp_path / "day.tif", (RAMP * white).astype(dtype))
    save(tmp_path / "night.tif", (RAMP * white / 200).astype(dtype))
    found = seen(tmp_path)
    assert_shows(found["day"], RAMP)
    assert_shows(found["night"], RAMP / 200)


def test_a_file_that_shows_its_white_is_not_stretched(tmp_path):
    pnm(tmp_path / "declared", np.rint(RAMP * 200), 4095)
    png(tmp_path / "widened", np.rint(RAMP * 15) * 257)
    found = seen(tmp_path)
    assert_shows(found["declared"], RAMP * 200 / 4095)
    assert_shows(found["widened"], RAMP * 15 / 255)


def test_nan_and_infinity_spoil_no_other_pixel(tmp_path):
    pixels, wanted = RAMP.astype("f"), RAMP.copy()
    pixels[3, :3] = np.nan, np.inf, -np.inf
    wanted[3, :3] = 0.505, 1, 0
    save(tmp_path / "a.tif", pixels)
    assert_shows(seen(tmp_path)["a"], wanted)
    assert "NaN or infinite pixels lie in 1 picture" in opened(tmp_path).notices[-1]


@pytest.mark.parametrize(
    ("pixels", "words"),
    [
        ((RAMP * 2 - 1).astype("f"), r"from -1 \(a.tif\) to 1"),
        ((RAMP * 4000 - 1024).astype("i"), "from -1024"),
        ((RAMP * -80).astype("f"), "from -80"),
        ((RAMP * 10).astype("f"), "to 10 "),
        ((RAMP / 1000).astype("f"), "to 0.001"),
        ((RAMP * 1e30).astype("f"), r"to 1e\+30"),
        (np.full((8, 8), np.nan, "f"), "a.tif: every pixel is NaN"),
        (np.where(RAMP < 1, RAMP * 4000, 65535).astype("u2"), "1 of 1 pictures would be nearly"),
    ],
)
def test_values_that_show_no_white_are_refused(tmp_path, pixels, words):
    save(tmp_path / "a.tif", pixels)
    with pytest.raises(InputError, match=words):
        opened(tmp_path)


def test_one_deeper_picture_does_not_blacken_the_rest(tmp_path):
    for number in range(5):
        png(tmp_path / str(number), RAMP * (4095 if number else 60000))
    with pytest.raises(InputError, match=r"0\.png has values up to 60000.*4 of 5"):
        opened(tmp_path)


def test_planes_that_pillow_garbles_are_refused(tmp_path):
    tiff(tmp_path / "a", COLOURS * 4095, planes=2)
    with pytest.raises(InputError, match="separate planes"):
        opened(tmp_path)


def test_jpeg_2000_of_8_bits_is_not_taken_for_deep(tmp_path):
    save(tmp_path / "a.jp2", np.rint(COLOURS * 255).astype("u1"))
    assert_shows(seen(tmp_path)["a"], COLOURS)


def palette(path, ink):
    picture = Image.fromarray(STROKE.astype("u1"))
    picture.putpalette([ink] * 6)
    picture.save(path, transparency=0, optimize=False)


def with_alpha(channels, ink, opaque=255):
    return np.dstack([*[np.full((8, 8), ink)] * channels, STROKE * opaque])


DRAWINGS = {
    "rgba.png": lambda path, ink: save(path, with_alpha(3, ink).astype("u1")),
    "rgba.tif": lambda path, ink: save(path, with_alpha(3, ink).astype("u1")),
    "rgba.webp": lambda path, ink: save(path, with_alpha(3, ink).astype("u1"), lossless=True),
    "la.png": lambda path, ink: save(path, with_alpha(1, ink).astype("u1")),
    "deep rgba.png": lambda path, ink: png(path, with_alpha(3, ink * 257, 65535)),
    "deep la.png": lambda path, ink: png(path, with_alpha(1, ink * 257, 65535)),
    "palette.png": palette,
    "palette.gif": palette,
    "key.png": lambda path, ink: save(path, np.where(STROKE, ink, 9).astype("u1"), transparency=9),
}


@pytest.mark.parametrize("name", DRAWINGS)
@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_stands_out_from_its_clear_ground(tmp_path, name, ink):
    DRAWINGS[name](tmp_path / name, ink)
    (found,) = seen(tmp_path).values()
    assert_shows(found, STROKE if ink else ~STROKE)
    assert "transparent ground" in opened(tmp_path).notices[-1]


@pytest.mark.parametrize("alpha", [0, 255])
def test_alpha_that_draws_nothing_changes_nothing(tmp_path, alpha):
    save(tmp_path / "a.png", np.rint(np.dstack([COLOURS * 255, RAMP * 0 + alpha])).astype("u1"))
    assert_shows(seen(tmp_path)["a"], COLOURS)
    assert not opened(tmp_path).notices
