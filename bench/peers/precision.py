"""Measures speed and fidelity to fp32 with published weights, and rewrites docs/performance.md.

The page is written from precision.json, so the rows can be run a few at a time.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from exports import published_model
from job import BUILD
from numpy.typing import NDArray
from only_avx2 import PACKAGE, checked_work, children_held_to_avx2
from outputs import peer_outputs
from pages import figure, write_precision_tables, write_table
from photos import Photo, find_photos, folder_of
from published import PUBLISHED, Floats
from runtimes import one_call, queued_calls
from turns import (
    SECONDS_A_TURN,
    Peer,
    Results,
    Sample,
    SavedResults,
    Turn,
    parse_arguments,
    positive,
    run_program,
    take_turns,
)

CALIBRATION_PHOTOS = 300  # at most; NNCF's default
REQUESTS = 4
START_UP_PHOTOS = 16
FOLDER_PHOTOS = START_UP_PHOTOS + 128


@dataclass(frozen=True)
class Engine:
    runtime: str
    precision: str
    merge_tokens: float = 0

    def __str__(self) -> str:
        merging = f", `--merge-tokens {self.merge_tokens}`" if self.merge_tokens else ""
        return f"{self.runtime} {self.precision}{merging}"


VIT_FP32, PEER_FP32 = Engine("vit", "fp32"), Engine("OpenVINO", "fp32")
VIT = [Engine("vit", "bf16"), Engine("vit", "int8")]
MERGED = Engine("vit", "int8", 0.3)
OPENVINO = [Engine("OpenVINO", "bf16"), Engine("OpenVINO", "int8")]
PEERS = [*OPENVINO, Engine("ONNX Runtime", "int8")]
AVX2_PEERS = [PEER_FP32, Engine("ONNX Runtime", "fp32")]
AVX2_ROW = "avx2: ViT-Base"


def cosines(a: Floats, b: Floats) -> NDArray[np.float64]:
    x, y = a.astype(np.float64), b.astype(np.float64)
    return np.asarray((x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1))


class Comparison:
    """The rows of one model."""

    def __init__(
        self, name: str, photos: list[Photo], calibration: list[Photo], threads: int, turns: int
    ) -> None:
        self.name, self.photos, self.calibration = name, photos, calibration
        self.threads, self.turns = threads, turns
        self.model = PUBLISHED[name]
        self.weights = self.model.download()
        self.engines = [VIT_FP32, *VIT, *[MERGED] * self.model.has_head, *PEERS]

    def flags(self, engine: Engine) -> list[object]:
        flags: list[object] = ["--model", self.weights, "--precision", engine.precision]
        flags += ["--merge-tokens", engine.merge_tokens] if engine.merge_tokens else []
        return [*flags, "--device", "cpu", "--threads", self.threads]

    def file(self, engine: Engine) -> Path:
        return published_model(
            engine.runtime, engine.precision, self.model, self.weights, self.calibration
        )

    def outputs(self, engine: Engine) -> Floats:
        if engine.runtime != "vit":
            file = self.file(engine)
            return peer_outputs(
                engine.runtime, file, engine.precision, self.model, self.photos, self.threads
            )
        flag, key = ("--logits", "logits") if self.model.has_head else ("--embed", "embedding")
        with folder_of(self.photos) as folder:
            done = run_program(
                BUILD / "examples/classify", *self.flags(engine), "--json", flag, folder
            )
        rows = sorted(map(json.loads, done.output.splitlines()), key=lambda row: row["file"])
        return np.array([row[key] for row in rows], np.float32)

    def prepare(self, table: str) -> None:
        for engine in AVX2_PEERS if table == "avx2" else (PEER_FP32, *PEERS):
            if table == "fidelity":
                self.outputs(engine)
            else:
                self.file(engine)

    def fidelity(self) -> Results:
        """Each side is compared with its own fp32, since their JPEG decoders round differently."""
        outputs = {engine: self.outputs(engine) for engine in (PEER_FP32, *self.engines)}
        between_sides = np.median(cosines(outputs[VIT_FP32], outputs[PEER_FP32]))
        if not between_sides > 0.999:
            sys.exit(f"{self.name}: in fp32, the median cosine to OpenVINO is {between_sides}")
        results: Results = {}
        for engine in self.engines:
            own, exact = (
                outputs[engine],
                outputs[VIT_FP32 if engine.runtime == "vit" else PEER_FP32],
            )
            each = cosines(own, exact)
            figures = {"photos": len(own), "least": each.min(), "mean": each.mean()}
            if self.model.has_head:
                figures["agrees"] = np.mean(own.argmax(1) == exact.argmax(1))
            results[str(engine)] = {key: round(float(value), 6) for key, value in figures.items()}
        return results

    def latency_bench(
        self, engine: Engine, requests: int, folder: Path = BUILD / "bench"
    ) -> Sample:
        """The median latency of one request thread, or the time per image of several."""
        done = run_program(
            folder / "latency_bench",
            *self.flags(engine),
            *("--requests", requests, "--seconds", SECONDS_A_TURN, "--json"),
            self.photos[0].file,
        )
        row = json.loads(done.output)
        ms = row["median_ms"] if requests == 1 else 1000 / row["images_per_second"]
        return Sample(ms, done.mb)

    def time(self, engines: list[Engine], turn_of: Callable[[Engine], Turn | Peer]) -> Results:
        return take_turns({str(engine): turn_of(engine) for engine in engines}, self.turns)

    def latency(self) -> Results:
        def turn_of(engine: Engine) -> Turn | Peer:
            if engine.runtime == "vit":
                return partial(self.latency_bench, engine, 1)
            work = (self.file(engine), engine.precision, pixels, self.threads)
            return Peer(partial(one_call, engine.runtime, *work))

        pixels = self.model.pixels(self.photos[0].file)
        return self.time(self.engines, turn_of)

    def avx2(self) -> Results:
        """The latency of the package and of the peers' fp32, on what looks like a CPU with AVX2."""

        def turn_of(engine: Engine) -> Turn | Peer:
            if engine.runtime == "vit":
                return partial(self.latency_bench, engine, 1, PACKAGE)
            work = (self.file(engine), engine.precision, pixels, self.threads)
            prepare = partial(one_call, engine.runtime, *work)
            return Peer(partial(checked_work, engine.runtime, prepare))

        pixels = self.model.pixels(self.photos[0].file)
        self.prepare("avx2")
        with children_held_to_avx2():
            return self.time([VIT_FP32, Engine("vit", "int8"), *AVX2_PEERS], turn_of)

    def requests(self) -> Results:
        def turn_of(engine: Engine) -> Turn | Peer:
            if engine.runtime == "vit":
                return partial(self.latency_bench, engine, REQUESTS)
            work = (self.file(engine), engine.precision, pixels, self.threads)
            return Peer(partial(queued_calls, *work, REQUESTS, calls), images_a_call=calls)

        pixels, calls = self.model.pixels(self.photos[0].file), 4 * REQUESTS
        return self.time([*VIT, *OPENVINO], turn_of)

    def classify(self, engine: Engine, photos: list[Photo]) -> tuple[float, float]:
        """A whole process's seconds and megabytes."""
        with folder_of(photos) as folder, tempfile.TemporaryDirectory() as out:
            npy = Path(out, "embeddings.npy")
            command: list[object]
            if engine.runtime == "vit":
                command = [BUILD / "examples/classify", *self.flags(engine), folder]
                command += [] if self.model.has_head else ["--embed-out", npy]
            else:
                command = [sys.executable, Path(__file__).with_name("openvino_classify.py")]
                command += [self.name, self.file(engine), engine.precision, self.threads]
                command += [folder, npy]
            done = run_program(*command)
        return done.seconds, done.mb

    def folder(self) -> Results:
        """Start-up is left out by subtracting the time of a process that reads only a few."""
        photos = [self.photos[i % len(self.photos)] for i in range(FOLDER_PHOTOS)]

        def turn(engine: Engine) -> Sample:
            start_up, _ = self.classify(engine, photos[:START_UP_PHOTOS])
            seconds, megabytes = self.classify(engine, photos)
            return Sample(1000 * (seconds - start_up) / (len(photos) - START_UP_PHOTOS), megabytes)

        engines = [*VIT, *OPENVINO]
        for engine in engines:
            self.classify(engine, photos[:1])  # brings its files into the disk cache
        return self.time(engines, lambda engine: partial(turn, engine))


TABLES = (Comparison.fidelity, Comparison.latency, Comparison.requests, Comparison.folder)
ROWS = {f"{table.__name__}: {name}": table for name in PUBLISHED for table in TABLES}
ROWS[AVX2_ROW] = Comparison.avx2


def write_avx2_table(results: Results) -> None:
    lines = [["Engine", "ms", *(f"Ratio to {peer}" for peer in AVX2_PEERS)]]
    for engine, each in results.items():
        ratios = [f"{results[str(peer)]['ms'] / each['ms']:.2f}×" for peer in AVX2_PEERS]
        lines.append([engine, figure(each["ms"]), *ratios])
    write_table("performance.md", "avx2", lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of photos to score")
    parser.add_argument(
        "--calibration", type=Path, required=True, help="other photos, for OpenVINO's int8"
    )
    parser.add_argument("--count", type=positive, help="score only this many; default: all")
    arguments = parse_arguments(parser, "latency: ViT-Base")

    calibration = find_photos(arguments.calibration)[:CALIBRATION_PHOTOS]
    if not calibration:
        parser.error(f"there are no JPEG or PNG files in {arguments.calibration}")
    calibrated = {photo.digest for photo in calibration}
    photos = [photo for photo in find_photos(arguments.photos) if photo.digest not in calibrated]
    if not photos:
        parser.error(f"{arguments.photos} has no JPEG or PNG files that are not for calibration")
    rows = [row for row in ROWS if re.search(arguments.only, row)]
    if not rows:
        parser.error(f"no row matches '{arguments.only}'")

    saved = SavedResults("precision.json")
    for name in PUBLISHED:
        own_rows = [row for row in rows if row.endswith(f": {name}")]
        if not own_rows:
            continue
        comparison = Comparison(
            name, photos[: arguments.count], calibration, arguments.threads, arguments.turns
        )
        for row in own_rows:
            if arguments.prepare:
                comparison.prepare(ROWS[row].__name__)
            else:
                saved.add(row, ROWS[row](comparison))
    if not arguments.prepare:
        write_precision_tables(list(PUBLISHED), saved.rows)
        if AVX2_ROW in saved.rows:
            write_avx2_table(saved.rows[AVX2_ROW])


if __name__ == "__main__":
    main()
