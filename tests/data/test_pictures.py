import hashlib
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from ovdu.data.catalogue import MAX_PICTURE_BYTES, Sample
from ovdu.data.pictures import decode, is_transparent, load, loose_pictures, verify
from ovdu.errors import OvduError
from tests.data.trees import picture_bytes, saved, write_pictures

# White on the left, and a different colour in each right-hand corner, so that any turn or flip shows.
PLAIN = Image.new("RGB", (48, 32), "white")
PLAIN.paste((200, 40, 40), (16, 0, 48, 16))
PLAIN.paste((40, 40, 200), (16, 16, 48, 32))
GREY = PLAIN.convert("L")


def sideways(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(PLAIN.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


def sideways_with_a_mistyped_tag():
    """Text where a number belongs, which Pillow reads but cannot write back."""
    orientation = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    unit = struct.pack("<HHI4s", ExifTags.Base.ResolutionUnit, 2, 3, b"in")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + unit + bytes(4)
    return saved(PLAIN.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)


def on_clear_black(mode):
    image = PLAIN.convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 16, 32))
    return image.convert(mode)


def sixteen_bit(dtype):
    return Image.fromarray((np.asarray(GREY, dtype=np.uint16) * 257).astype(dtype))


VARIANTS = {
    "sideways JPEG": (sideways("JPEG"), PLAIN),
    "sideways TIFF": (sideways("TIFF"), PLAIN),
    "sideways HEIC": (saved(Image.open(io.BytesIO(sideways("PNG"))), "HEIF"), PLAIN),
    "transparent HEIC": (saved(on_clear_black("RGBA"), "HEIF"), PLAIN),
    "large profile": (saved(PLAIN, "PNG", icc_profile=bytes(2**22)), PLAIN),
    "JPEG 2000": (saved(PLAIN, "JPEG2000"), PLAIN),
    "sideways WebP": (sideways("WEBP"), PLAIN),
    "sideways, with a mistyped tag": (sideways_with_a_mistyped_tag(), PLAIN),
    "garbled EXIF": (saved(PLAIN, "PNG", exif=b"Exif\0\0garbled!"), PLAIN),
    "transparent": (saved(on_clear_black("RGBA"), "PNG"), PLAIN),
    "transparent grey": (saved(on_clear_black("LA"), "PNG"), GREY),
    "transparent palette": (saved(on_clear_black("P"), "PNG"), PLAIN),
    "transparent GIF": (saved(on_clear_black("RGBA"), "GIF"), PLAIN),
    "palette": (saved(PLAIN.quantize(), "PNG"), PLAIN),
    "grey": (saved(GREY, "JPEG"), GREY),
    "CMYK": (saved(PLAIN.convert("CMYK"), "JPEG"), PLAIN),
    "16-bit PNG": (saved(sixteen_bit("<u2"), "PNG"), GREY),
    "16-bit big-endian TIFF": (saved(sixteen_bit(">u2"), "TIFF"), GREY),
    "floating-point TIFF": (saved(Image.fromarray(np.asarray(GREY, dtype=np.float32) / 255), "TIFF"), GREY),
}


@pytest.mark.parametrize(("data", "twin"), VARIANTS.values(), ids=VARIANTS)
def test_a_variant_decodes_to_its_plain_twin(data, twin):
    image = decode(data)
    assert (image.mode, image.size) == ("RGB", PLAIN.size)
    assert np.abs(np.asarray(image, dtype=float) - np.asarray(twin.convert("RGB"))).mean() < 5


def png_claiming(width, height):
    data = saved(PLAIN, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty file"),
        (b"<html>Not found</html>", "not a picture"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (saved(PLAIN, "EPS"), "not a picture"),
        (saved(PLAIN, "JPEG")[:-40], "damaged"),
        (png_claiming(16_000, 16_000), "250 megapixels"),
        (png_claiming(90_000, 90_000), "250 megapixels"),
    ],
    ids=["empty", "text", "pointer", "PostScript", "truncated", "large", "huge"],
)
def test_an_unusable_picture_is_refused_with_the_reason(data, reason):
    with pytest.raises(OvduError, match=reason):
        decode(data)


@pytest.mark.filterwarnings("error")
def test_a_60_megapixel_header_is_not_refused_for_its_size():
    with pytest.raises(OvduError, match=r"damaged.*(truncated|data stream)"):
        decode(png_claiming(9_504, 6_336))


def test_verify_keeps_order_and_names_what_it_skips(tmp_path):
    write_pictures(tmp_path, ["a.png", "b.png", "c.png", "d.png", "e.png"])
    pictures = list(loose_pictures([tmp_path]))
    (tmp_path / "b.png").unlink()
    with (tmp_path / "d.png").open("r+b") as sparse:
        sparse.truncate(MAX_PICTURE_BYTES + 1)

    samples, skipped = verify(pictures)

    kept = ["a.png", "c.png", "e.png"]
    assert [s.sha256 for s in samples] == [hashlib.sha256(picture_bytes(name)).hexdigest() for name in kept]
    assert [entry.path for entry in skipped] == [str(tmp_path / "b.png"), str(tmp_path / "d.png")]
    assert "1024 MB" in skipped[1].reason
    with pytest.raises(OvduError, match=r"b\.png: cannot be opened"):
        load(Sample(pictures[1], "0"))
    with pytest.raises(OvduError, match=r"a\.png: it has changed"):
        load(Sample(pictures[0], samples[1].sha256))


def test_every_file_is_a_picture_a_side_file_or_skipped(tmp_path):
    pictures = [".c.png", "A.JPG", "b.jpg_large", "caption.txt", "deep/download"]
    bins = ("#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot", ".Trash-1000", ".zfs", "@eaDir")
    write_pictures(tmp_path, [*pictures, ".private/1.png", *(f"{name}/1.png" for name in bins)])
    for name in ("A.xmp", "A.json", "._A.JPG", ".DS_Store", "Thumbs.db", "LICENSE", "a.tar.gz", "clip.mov"):
        (tmp_path / name).write_bytes(b"other")
    for name in (
        "A.JPG:Zone.Identifier",
        "moved.png\uf03aZone.Identifier",
        "A.JPG:com.dropbox.attrs",
        "1:30.mov",
    ):
        (tmp_path / name).write_bytes(b"other")
    (tmp_path / "drawing.eps").write_bytes(saved(PLAIN, "EPS"))
    for name, target in {"gone": "absent", "gone.jpg": "absent", "self": "self", "up": "."}.items():
        (tmp_path / name).symlink_to(target)

    found = list(loose_pictures([tmp_path], skipped := []))

    assert [each.name for each in found] == [f"{tmp_path}/{name}" for name in pictures]
    assert {each.path.removeprefix(f"{tmp_path}/"): each.reason for each in skipped} == {
        **dict.fromkeys(("gone", "gone.jpg", "self"), "a link that leads nowhere"),
        **dict.fromkeys(("clip.mov", "1:30.mov", "drawing.eps"), "not a picture in a supported format"),
        ".private": "a hidden folder",
        "a.tar.gz": "an archive; unpack it",
        "up": "a link back to a folder above it",
    }
    for name, message in {"absent.png": "no picture or folder", "a.tar.gz": "an archive"}.items():
        with pytest.raises(OvduError, match=message):
            list(loose_pictures([tmp_path / name]))


def test_a_transparent_heic_can_be_seen_without_its_alpha(tmp_path):
    (tmp_path / "a.heic").write_bytes(VARIANTS["transparent HEIC"][0])
    assert is_transparent(verify(loose_pictures([tmp_path]))[0][0])


@pytest.mark.parametrize("step", ["PIL.ImageFile.ImageFile.load", "PIL.ImageOps.exif_transpose"])
def test_a_sound_picture_is_neither_skipped_nor_left_sideways_for_lack_of_memory(step, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise MemoryError

    pictures = list(loose_pictures([write_pictures(tmp_path, ["a.png"])]))
    monkeypatch.setattr(step, fail)
    with pytest.raises(OvduError, match=r"too little memory to decode .*a\.png"):
        verify(pictures)
