"""Times loading 12-megapixel JPEGs as a model's input on one core, beside Pillow, and compares
DINOv2's embeddings from reduced and from full decoding.

`make bench-decode ARGS='--photos DIR'` makes the JPEGs from any photos. Results are printed.
"""

import argparse
import os
import re
import statistics
import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
from job import BUILD, Work
from photos import find_photos
from PIL import Image, ImageOps
from published import PUBLISHED
from turns import Peer, Sample, Turn, parse_arguments, positive, run_program, take_turns

SIZE = (4032, 3024)
DINOV2 = PUBLISHED["DINOv2-small"]


@dataclass(frozen=True)
class Form:
    """How the files are saved."""

    quality: int = 92
    subsampling: str = "4:2:0"
    restart_marker_rows: int = 0
    progressive: bool = False


FORMS = {
    "phone": Form(),
    "restart markers": Form(restart_marker_rows=1),
    "camera": Form(quality=96, subsampling="4:2:2"),
    "web": Form(quality=80),
    "progressive": Form(quality=80, progressive=True),
}


def enlarged(photo: Path, seed: int) -> Image.Image:
    """Enlarging alone gives a smooth image that decodes far faster than a real one. So the photo
    also supplies fine texture, tiled at its own scale, and noise stands in for the sensor's."""
    with Image.open(photo) as file:
        small = file.convert("RGB")
    scene = np.asarray(ImageOps.fit(small, SIZE, Image.Resampling.BICUBIC), np.float32)
    grey = small.convert("L")
    blurred = grey.reduce(3).resize(grey.size, Image.Resampling.BILINEAR)
    detail = np.asarray(grey, np.float32) - np.asarray(blurred, np.float32)
    texture = np.pad(detail, [(0, SIZE[1]), (0, SIZE[0])], "symmetric")[: SIZE[1], : SIZE[0]]
    noise = np.random.default_rng(seed).standard_normal(texture.shape, np.float32)
    pixels = scene + (0.4 * texture + 2 * noise)[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_jpegs(photos: list[Path], folders: dict[str, Path]) -> None:
    """Every third is stored on its side, as a phone that is held upright stores it."""
    for i, (photo, orientation) in enumerate(zip(photos, cycle([1, 1, 6]))):
        image, exif = enlarged(photo, i), Image.Exif()
        exif[0x112] = orientation
        for row, folder in folders.items():
            image.save(folder / f"{i:04}.jpg", exif=exif, **vars(FORMS[row]))


def pillow_work(folder: Path, draft: bool) -> Work:
    """DINOv2's preprocessing: a short side of 256, and the middle 224."""
    mean, deviation = np.array([DINOV2.mean, DINOV2.deviation], np.float32)

    def load(file: Path) -> object:
        with Image.open(file) as image:
            if draft:
                image.draft("RGB", (512, 512))
            width, height = (256 * side // min(image.size) for side in image.size)
            resized = image.resize((width, height), Image.Resampling.BICUBIC)
        ImageOps.exif_transpose(resized, in_place=True)  # now that it costs little
        left, top = (resized.width - 224) // 2, (resized.height - 224) // 2
        pixels = np.asarray(resized.crop((left, top, left + 224, top + 224)), np.float32)
        return (pixels / 255 - mean) / deviation

    files = sorted(folder.iterdir())
    return lambda: [load(file) for file in files]


def vit_turn(*arguments: object) -> Sample:
    done = run_program(BUILD / "bench/decode_bench", *arguments)
    return Sample(statistics.median(map(float, done.output.split())), done.mb)


def report(row: str, folder: Path, model: Path, turns: int) -> None:
    sizes = [file.stat().st_size / 1e6 for file in folder.iterdir()]
    engines: dict[str, Turn | Peer] = {
        "vit": partial(vit_turn, model, folder),
        "vit, every pixel": partial(vit_turn, model, folder, "--full"),
        "Pillow": Peer(partial(pillow_work, folder, False), len(sizes)),
        "Pillow's draft": Peer(partial(pillow_work, folder, True), len(sizes)),
    }
    ms = {name: figures["ms"] for name, figures in take_turns(engines, turns).items()}
    output = run_program(BUILD / "bench/decode_bench", model, folder, "--cosines").output
    cosines = list(map(float, output.split()))
    print(
        f"{row}, {statistics.mean(sizes):.1f} MB a file: "
        + "; ".join(f"{name} {value:g} ms" for name, value in ms.items())
        + f"\n  {ms['Pillow'] / ms['vit']:.2f} times Pillow's speed; cosine to full decoding: "
        f"least {min(cosines):.5f}, mean {statistics.mean(cosines):.5f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of any photos")
    parser.add_argument("--count", type=positive, default=12)
    parser.add_argument("--model", type=Path, help="DINOv2's folder; default: download it")
    arguments = parse_arguments(parser, "phone")
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rows = [row for row in FORMS if re.search(arguments.only, row)]
    if not rows:
        parser.error(f"no row matches '{arguments.only}'")
    photos = [photo.file for photo in find_photos(arguments.photos)[: arguments.count]]
    if not photos:
        parser.error(f"there are no photos in {arguments.photos}")
    model = arguments.model or DINOV2.download()
    if arguments.prepare:
        return

    with tempfile.TemporaryDirectory() as root:
        folders = {row: Path(root, row) for row in rows}
        for folder in folders.values():
            folder.mkdir()
        write_jpegs(photos, folders)
        for row, folder in folders.items():
            report(row, folder, model, arguments.turns)


if __name__ == "__main__":
    main()
