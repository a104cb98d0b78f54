"""Files as people have them give the result of the clean file, or a message that names the file and the cause."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from runner.errors import InvalidInput
from runner.storage.files import matching, read_text
from runner.storage.images import read_rgb
from runner.supervisor.inputs import Inputs, unchanged
from tests.support import colour_folders, custom, passes, plan, run_job

CONVNET = (*custom("convnet"), "device=cpu")
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)


def top5(path, *more):
    return [each["top5"] for each in passes(*CONVNET, "data=images", f"data.path={path}", *more).predictions]


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.WEBP", {"lossless": True}), ("a.TIFF", {}), ("a.bmp", {}), ("ü b.jpg", {"format": "PNG"})],
)
def test_lossless_formats_give_the_same_answer_whatever_their_name(name, options):
    Path("folder").mkdir()
    Image.fromarray(PIXELS).save("clean.png")
    Image.fromarray(PIXELS).save(Path("folder", name), **options)
    assert top5("folder") == top5("clean.png")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_undone(orientation):
    stored = [PIXELS, PIXELS[:, ::-1], PIXELS[::-1, ::-1], PIXELS[::-1]]
    stored += [PIXELS.swapaxes(0, 1), np.rot90(PIXELS), PIXELS[::-1, ::-1].swapaxes(0, 1), np.rot90(PIXELS, -1)]
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored[orientation - 1]).save("turned.png", exif=exif)
    assert np.array_equal(read_rgb("turned.png"), PIXELS)


@pytest.mark.parametrize("deep", [lambda x: x.astype(">u2") * 257, lambda x: (x / 255).astype(np.float32)])
def test_deep_grey_tiffs_are_rescaled(deep):
    Image.fromarray(deep(PIXELS[..., 0])).save("deep.tif")
    assert np.array_equal(np.asarray(read_rgb("deep.tif"))[..., 0], PIXELS[..., 0])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 1_000_000])
def test_an_image_beyond_the_limit_is_refused_by_its_header(side):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    Path("huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(InvalidInput, match=r"huge\.png has more than 268,435,456 pixels"):
        read_rgb("huge.png")


@pytest.mark.parametrize("name", ["cut.png", "empty.jpg", "phone.HEIC"])
def test_a_damaged_image_stops_the_run_or_is_counted_and_listed(name):
    clean = colour_folders("clean")
    damaged = Path(shutil.copytree(clean, "damaged"), "green", name)
    damaged.write_bytes(Path(clean, "red/0.png").read_bytes()[: 900 if name == "cut.png" else 0])
    job = (*CONVNET, "model.num_classes=3", "data=images")
    stopped = run_job(*job, "data.path=damaged")
    assert stopped.exit_code == 2
    assert name in stopped.message
    assert "top1_accuracy" not in stopped.metrics
    skipped, expected = passes(*job, "data.path=damaged", "data.on_error=skip"), passes(*job, "data.path=clean")
    assert (skipped.metrics["skipped_files"], skipped.metrics["loss"]) == (1, expected.metrics["loss"])
    assert skipped.warnings[0].startswith("1 of 13 files")
    assert [name in entry for entry in skipped.provenance["data"]["skipped"]] == [True]


def test_loops_of_links_repeat_no_file_wherever_a_folder_is_walked():
    colour_folders("colours")
    for name in ("red", "green"):
        Path("colours", name, "all").symlink_to("..")
    assert len(top5("colours")) == len(list(matching("colours/**/*.png"))) == 12
    config = plan("data=images", "data.path=colours").resolved
    Inputs(config).save(Path())
    assert unchanged(Path(), config)


def test_a_flat_val_folder_is_no_class():
    Path("photos").mkdir()
    Path(colour_folders("colours"), "red").rename("photos/val")
    result = passes(*CONVNET, "data=images", "data.path=photos")
    assert (len(result.predictions), result.warnings) == (4, [])
    assert "top1_accuracy" not in result.metrics
    Path("colours").rename("photos/train")
    trained = passes(*CONVNET, "data=images", "data.path=photos", "mode=train", "mode.epochs=3")
    assert {each["label"] for each in trained.predictions[0]["top5"]} == {"blue", "green"}
    assert "no evaluation after training" in trained.warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_a_users_yaml(encoding):
    Path("plugins/experiment").mkdir(parents=True)
    Path("plugins/experiment/mine.yaml").write_text("# @package _global_ \r\n\r\nbatch_size: 3  # é\r\n", encoding)
    if encoding == "latin-1":
        with pytest.raises(InvalidInput, match=r"mine\.yaml .*UTF-8"):
            plan("experiment=mine")
    else:
        assert plan("experiment=mine").job.batch_size == 3


@pytest.mark.parametrize("text", ["", "a", "写真\n", "[PAD]\nä\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *(("\ufeff", f"utf-{n}") for n in (8, "16-le", "16-be"))]
)
def test_text_in_each_encoding(text, mark, encoding):
    Path("text").write_bytes((mark + text.replace("\n", "\r\n")).encode(encoding))
    assert read_text(Path("text")) == text
