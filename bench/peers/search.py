"""Times image_search with SigLIP Base beside transformers, as whole processes, turn about.

The largest index takes 3.2 GB in the temporary folder. The results are printed, not saved.
"""

import argparse
import os
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from job import BUILD
from photos import find_photos
from PIL import Image
from turns import Sample, Turn, parse_arguments, positive, run_program, take_turns

PYTHON = [sys.executable, Path(__file__).with_name("search_torch.py")]
QUERY = "a dog on a beach"


def make_camera_photos(source: Path, folder: Path, count: int) -> None:
    """Photos enlarged to 12 megapixels, with grain that makes the files as large as a phone's."""
    folder.mkdir()
    grain = np.random.default_rng(0).normal(0, 5, (3000, 4000, 1)).astype(np.int16)
    photos = find_photos(source)[:8]
    for i in range(count):
        if i >= len(photos):
            os.link(folder / f"{i % len(photos):05}.jpg", folder / f"{i:05}.jpg")
            continue
        pixels = np.asarray(Image.open(photos[i].file).convert("RGB").resize((4000, 3000))) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            folder / f"{i:05}.jpg", quality=92
        )


def fill_index(folder: Path, rows: int) -> None:
    """Puts random rows in place of an index's own."""
    width = np.load(folder / "embeddings.npy", mmap_mode="r").shape[1]
    files = np.zeros(rows, np.load(folder / "files.npy", mmap_mode="r").dtype)
    files["path"] = [b"/photos/%07d.jpg" % row for row in range(rows)]
    np.save(folder / "files.npy", files)
    embeddings = np.lib.format.open_memmap(  # type: ignore[no-untyped-call, unused-ignore]
        folder / "embeddings.npy", "w+", np.float32, (rows, width)
    )
    random = np.random.default_rng(0)
    for first in range(0, rows, 10_000):
        block = random.random((min(10_000, rows - first), width), np.float32) - 0.5
        embeddings[first : first + 10_000] = block / np.linalg.norm(block, axis=1, keepdims=True)
    embeddings.flush()


def timed(*command: object) -> Sample:
    done = run_program(*command)
    return Sample(1000 * done.seconds, done.mb)


def timed_afresh(out: Path, *command: object) -> Sample:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    return timed(*command)


def report(row: str, engines: dict[str, Turn], turns: int) -> None:
    # take_turns ends after one round of work this long, so the rounds are counted here.
    rounds = [take_turns(engines, 1) for _ in range(turns)]
    seconds = {name: np.median([each[name]["ms"] for each in rounds]) / 1000 for name in engines}
    print(row)
    for name, own in seconds.items():
        is_compared = name != "Python" and "Python" in seconds
        ratio = f", {seconds['Python'] / own:.1f}× Python's speed" if is_compared else ""
        print(f"  {name}: {own:.3g} s, {rounds[-1][name]['mb']:g} MB{ratio}", flush=True)


class Rows:
    def __init__(self, model: str, photos: Path, scratch: Path, turns: int) -> None:
        self.model, self.photos, self.scratch, self.turns = model, photos, scratch, turns
        self.ours = [
            BUILD / "examples/image_search",
            "--model",
            model,
            "--device",
            "cpu",
            "--index",
        ]

    def index(self, row: str, count: int) -> None:
        photos = self.scratch / "photos"
        make_camera_photos(self.photos, photos, count)
        out = {name: self.scratch / name for name in ("fp32", "int8", "Python")}
        commands = {
            name: [*self.ours, out[name], photos, "--precision", name] for name in ("fp32", "int8")
        } | {"Python": [*PYTHON, "index", self.model, photos, out["Python"]]}
        engines: dict[str, Turn] = {
            name: partial(timed_afresh, out[name], *commands[name]) for name in out
        }
        report(row, engines, 1)
        rows = {name: np.load(folder / "embeddings.npy") for name, folder in out.items()}
        for name in ("fp32", "int8"):
            least = (rows[name] * rows["Python"]).sum(1).min()
            print(f"  {name}: least cosine to Python's {least:.5f}")

    def random_index(self, rows: int) -> Path:
        folder = self.scratch / "random"
        if not folder.exists():
            run_program(*self.ours, folder, find_photos(self.photos)[0].file)
        fill_index(folder, rows)
        return folder

    def query(self, row: str, rows: int) -> None:
        folder = self.random_index(rows)
        commands = {"vit": [*self.ours, folder, "--text", QUERY]}
        if rows <= 100_000:
            commands["Python"] = [*PYTHON, "query", self.model, folder, QUERY]
        found = {tuple(run_program(*each).output.split()[1::2]) for each in commands.values()}
        if len(found) > 1:  # that run also filled the page cache
            sys.exit(f"the two sides found different files: {found}")
        report(row, {name: partial(timed, *each) for name, each in commands.items()}, self.turns)

    def duplicates(self, row: str, rows: int) -> None:
        report(row, {"vit": partial(timed, *self.ours, self.random_index(rows), "--duplicates")}, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    data = os.environ.get("VIT_TEST_DATA")
    parser.add_argument(
        "--photos", type=Path, default=data and Path(data, "photos"), required=not data
    )
    parser.add_argument("--model", default="google/siglip-base-patch16-224", help="or its folder")
    parser.add_argument(
        "--shrink", type=positive, default=1, help="divides every size, for a trial"
    )
    arguments = parse_arguments(parser, "query, 100,000")
    model = arguments.model
    if not Path(model).is_dir():  # so that neither side is timed asking the hub
        model = snapshot_download(model, allow_patterns=["*.json", "*.model", "*.safetensors"])
    if arguments.prepare:
        return
    with tempfile.TemporaryDirectory() as scratch:
        rows = Rows(model, arguments.photos, Path(scratch), arguments.turns)
        for work, what, sizes in (
            (rows.index, "JPEGs of 12 megapixels", [200]),
            (rows.query, "rows", [100_000, 1_000_000]),
            (rows.duplicates, "rows", [10_000, 30_000, 100_000]),
        ):
            for size in (max(each // arguments.shrink, 1) for each in sizes):
                row = f"{work.__name__}, {size:,} {what}"
                if re.search(arguments.only, row):
                    work(row, size)


if __name__ == "__main__":
    main()
