"""Captioned panels, laid out as a sheet or played as an animation."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from occ4d.fileio.files import atomic_path
from occ4d.fileio.outputs import IMAGE, SIGNATURE, check_replaceable

MARGIN = 6
TITLE_HEIGHT = 28
LEGEND_HEIGHT = 22
FONT, LEGEND_FONT = ImageFont.load_default(size=18), ImageFont.load_default(size=14)
VIDEO_RATE = 20  # frames a second


def add_caption(image: NDArray[np.uint8], caption: str) -> Image.Image:
    rows, columns, _ = image.shape
    width = max(columns, int(FONT.getlength(caption)) + 4)
    panel = Image.new("RGB", (width, rows + TITLE_HEIGHT), "white")
    panel.paste(Image.fromarray(image), (0, TITLE_HEIGHT))
    draw = ImageDraw.Draw(panel)
    draw.text((2, 3), caption, "black", FONT)
    draw.rectangle((0, TITLE_HEIGHT, columns - 1, panel.height - 1), outline="lightgrey")
    return panel


def build_sheet(
    rows: Sequence[Sequence[Image.Image | None]], legend: Mapping[str, tuple] | None = None
) -> Image.Image:
    """Arrange panels in rows, above a legend of names and colours. None leaves a gap."""
    cells = [(r, c, panel) for r, row in enumerate(rows) for c, panel in enumerate(row) if panel]
    widths, heights = [0] * max(map(len, rows)), [0] * len(rows)
    for r, c, panel in cells:
        widths[c] = max(widths[c], panel.width + MARGIN)
        heights[r] = max(heights[r], panel.height + MARGIN)
    lefts, tops = list(accumulate(widths, initial=MARGIN)), list(accumulate(heights, initial=0))
    entries, x, y = [], MARGIN, tops[-1]
    for name, colour in (legend or {}).items():
        width = int(LEGEND_FONT.getlength(name)) + 18
        if x > MARGIN and x + width > lefts[-1] - MARGIN:
            x, y = MARGIN, y + LEGEND_HEIGHT
        entries.append((x, y, name, colour))
        x += width + 14
    page = Image.new("RGB", (lefts[-1], y + LEGEND_HEIGHT if entries else y), "white")
    for r, c, panel in cells:
        page.paste(panel, (lefts[c], tops[r]))
    draw = ImageDraw.Draw(page)
    for x, y, name, colour in entries:
        draw.rectangle((x, y + 2, x + 13, y + 15), colour, "grey")
        draw.text((x + 18, y), name, "black", LEGEND_FONT)
    return page


def replace_image(path: Path) -> AbstractContextManager[Path]:
    """Return `atomic_path(path)`, but raise if the file exists and lacks `SIGNATURE`."""
    check_replaceable(path, IMAGE, "path")
    return atomic_path(path)


def save_image(image: Image.Image, path: Path) -> None:
    (metadata := PngInfo()).add_text("Software", SIGNATURE)
    with replace_image(path) as temporary_path:
        options = dict(compress_level=3, quality=90, pnginfo=metadata, comment=SIGNATURE)
        image.save(temporary_path, None, **options)


def save_gif(frames: Sequence[Image.Image], seconds: NDArray, path: Path) -> None:
    """Save a looping GIF, in which each frame lasts its entry in `seconds`."""
    # Use one palette for all frames, or static regions would flicker.
    sampled_pixels = np.vstack([np.asarray(frame)[::3, ::3] for frame in frames])
    palette = Image.fromarray(sampled_pixels).quantize(255, Image.Quantize.FASTOCTREE)
    palette.putpalette(bytes(palette.getpalette() or ()).ljust(3 * 256, b"\xff"))
    first, *rest = (_to_indexed(frame, palette) for frame in frames)
    durations = (1000 * seconds).round().astype(int).tolist()
    with replace_image(path) as temporary_path:
        timing = durations if rest else durations[0]
        first.save(
            temporary_path,
            save_all=True,
            append_images=rest,
            duration=timing,
            loop=0,
            comment=SIGNATURE,
        )


def _to_indexed(frame: Image.Image, palette: Image.Image) -> Image.Image:
    """Quantise a frame. White gets the last palette entry, since Pillow may map it to pale grey."""
    indexed = frame.quantize(palette=palette, dither=Image.Dither.NONE)
    indexed.paste(255, mask=frame.convert("L").point([0] * 255 + [255]))
    return indexed


def save_video(frames: Sequence[Image.Image], seconds: NDArray, path: Path) -> None:
    """Save an H.264 video, in which each frame lasts its entry in `seconds`."""
    from imageio_ffmpeg import write_frames  # imported lazily, since few runs write videos

    repeats = np.diff((seconds.cumsum() * VIDEO_RATE).round(), prepend=0).astype(int)
    # Players need even dimensions.
    padding_filter = [
        "-vf",
        "pad=ceil(iw/2)*2:ceil(ih/2)*2:color=white",
    ]
    parameters = [*padding_filter, "-metadata", f"comment={SIGNATURE}"]
    options = dict(fps=VIDEO_RATE, quality=7, macro_block_size=1, ffmpeg_log_level="error")
    with (
        replace_image(path) as temporary_path,
        closing(
            write_frames(temporary_path, frames[0].size, output_params=parameters, **options)
        ) as video,
    ):
        video.send(None)
        for frame, count in zip(frames, repeats, strict=True):
            for _ in range(count):
                video.send(frame.tobytes())
