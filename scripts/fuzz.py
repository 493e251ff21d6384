"""Runs the fuzz targets side by side, each from the fixtures, under a cap on memory and time."""

import argparse
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
BUILD = ROOT / "build" / "fuzz"
TARGETS = [
    "configs",
    "checkpoint",
    "safetensors",
    "exif",
    "tiff",
    "idx",
    "tokenizer",
    "npy",
    "labels",
    "csv",
    "adapter",
]


def header_of(path: Path) -> bytes:
    content = path.read_bytes()
    return content[8 : 8 + int.from_bytes(content[:8], "little")]


def seeds(target: str) -> Iterator[bytes]:
    if target == "idx":
        plain = bytes([0, 0, 8, 2, 0, 0, 0, 2, 0, 0, 0, 3]) + bytes(range(6))
        yield from (plain, gzip.compress(plain, mtime=0))
    elif target == "npy":
        header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }".ljust(118)
        yield b"\x93NUMPY\x01\x00\x76\x00" + header
    elif target == "labels":
        yield from ("ant\r\n\n 猫 🐈\nant".encode(name) for name in ("utf-8-sig", "utf-16"))
    elif target == "safetensors":
        yield (FIXTURES / "losses.safetensors").read_bytes()
        for dtype, shape in (("F32", [4, 4]), ("F16", [32]), ("BF16", [2, 2, 8])):
            tensor = {"dtype": dtype, "shape": shape, "data_offsets": [0, 64]}
            yield json.dumps({"__metadata__": {"a": "b"}, "x": tensor}).encode()
    elif target == "configs":
        for path in sorted(FIXTURES.glob("models/*/*.json")):
            place = {"model": path.parent.name, "file": path.name}
            yield json.dumps(json.loads(path.read_bytes()) | place).encode()
        for name, folder in (("format_1", "format_1/model"), ("int8", "format_2/int8_model")):
            ours = json.loads((FIXTURES / folder / "config.json").read_bytes())
            yield json.dumps(ours | {"model": name, "file": "config.json"}).encode()
        sizes = {"patch_size": 4, "depth": 2, "mlp_ratio": 4, "registers": 1, "pooling": "mean"}
        document = {"num_classes": 3, "architecture": "ViT-Tiny", "transformer_config": sizes}
        yield json.dumps(document).encode()
    elif target == "adapter":
        yield from (path.read_bytes() for path in sorted(FIXTURES.glob("adapters/*/adapter*.json")))
    elif target == "tokenizer":
        yield from (path.read_bytes() for path in sorted(FIXTURES.glob("tokenizers/clip/*.txt")))
        for path in sorted(FIXTURES.glob("tokenizers/*/tokenizer*.json")):
            document = json.loads(path.read_bytes())
            if "model" in document:  # cut to fit -max_len
                document["model"]["merges"] = document["model"]["merges"][:20]
            place = {"folder": path.parent.name, "file": path.name}
            yield json.dumps(document | place, ensure_ascii=False, separators=(",", ":")).encode()
    elif target == "csv":
        yield b'file,tags,split\nrgb.png,"a, b",train\ngrey.jpg,a,train\nrgb.bmp,b,val\n'
        yield b"Title\r\n;file;a;b\r\n0;rgb.png;1;0\r\n1;grey.jpg;1;1\r\n2;rgb.bmp;0;1\r\n"
        yield "rgb.png\t1.234,5\ngrey.jpg\t-2e3\nrgb.bmp\t1,234\n".encode("utf-16")
    elif target == "exif":
        images = sorted([*FIXTURES.glob("pictures/*"), *FIXTURES.glob("codecs/*")])
        yield from (p.read_bytes() for p in images if p.suffix not in (".txt", ".safetensors"))
    elif target == "tiff":  # the values of the tags that fuzz.cpp lists, and then the samples
        for bits, photometric, samples, planes, extra in (
            (1, 0, 1, 1, 0),
            (4, 3, 1, 1, 0),
            (16, 2, 4, 2, 1),
            (8, 5, 4, 1, 0),
            (8, 6, 3, 1, 0),
        ):
            for tile in (0, 16):
                tags = [19, 5, bits, 1, photometric, 6, samples, 2, planes, tile, tile, extra, 1]
                yield bytes(tags) + bytes(range(256)) * 8
    else:
        header = json.loads(header_of(FIXTURES / "format_1" / "checkpoint.safetensors"))
        yield header["__metadata__"]["vit.checkpoint"].encode()


def fuzz(target: str, flags: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(seeds(target)):
            (corpus / str(number)).write_bytes(seed)
        limits = ["-max_len=8192", "-timeout=10", "-malloc_limit_mb=256", "-rss_limit_mb=2048"]
        command = [f"{BUILD}/tests/fuzz", *limits, f"-artifact_prefix={BUILD}/{target}-", *flags]
        result = subprocess.run(
            [*command, corpus],
            cwd=folder,
            env=os.environ | {"VIT_FUZZ": target},
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", result.stderr)
    if result.returncode != 0 or done is None:
        print(f"{target}: FAILED\n{result.stderr[-6000:]}", flush=True)
        return False
    print(f"{target}: {int(done[1]):,} inputs, {int(done[2]):,} edges, no fault", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"default: {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, help="of each; default: 3,000 inputs from seed 1")
    arguments = parser.parse_args()
    timed = [f"-max_total_time={arguments.seconds}"]
    flags = timed if arguments.seconds else ["-seed=1", "-runs=3000"]
    flags.append("-entropic=0")  # which takes a quarter of the time on the targets with many edges
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda target: fuzz(target, flags), arguments.targets or TARGETS))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
