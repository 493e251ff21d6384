"""Times the wheel and libvit.so with ViT-Base beside the native build, and the wheel's cold start.

`make bench-binding ARGS=photo.jpg` builds them first. The results are printed, not saved.
"""

import argparse
import ctypes
import json
import os
import re
import sys
from functools import partial
from pathlib import Path

from job import BUILD, Work
from published import PUBLISHED, SIDE
from turns import SECONDS_A_TURN, Peer, Sample, Turn, parse_arguments, run_program, take_turns

SITE = BUILD / "wheel/site"
LIBVIT = BUILD / "package/bindings/c/libvit.so"
PRECISIONS = {"fp32": 1, "bf16": 2, "int8": 3}  # as in vit.h

# Whole programs, which get the model's folder and the image, and print the top class.
FIRST_ANSWER = {
    "wheel": """
import sys, vit_engine
print(vit_engine.load(sys.argv[1]).classify(sys.argv[2])[0].label)
""",
    "transformers": """
import sys, torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification
processor = AutoImageProcessor.from_pretrained(sys.argv[1])
model = AutoModelForImageClassification.from_pretrained(sys.argv[1])
with torch.inference_mode():
    logits = model(**processor(Image.open(sys.argv[2]).convert("RGB"), return_tensors="pt")).logits
print(model.config.id2label[logits.argmax().item()])
""",
}


def wheel_work(weights: Path, image: Path, precision: str, threads: int) -> Work:
    import vit_engine

    vit_engine.set_num_threads(threads)
    model = vit_engine.load(weights, precision=precision)  # type: ignore[arg-type]
    return partial(model.logits, model.preprocess([image]))


class LoadOptions(ctypes.Structure):
    _fields_ = [
        ("device", ctypes.c_char_p),
        ("precision", ctypes.c_int32),
        ("map_weights", ctypes.c_int32),
    ]


def libvit_work(weights: Path, image: Path, precision: str, threads: int) -> Work:
    library = ctypes.CDLL(str(LIBVIT))
    library.vit_last_error.restype = ctypes.c_char_p

    def call(name: str, *arguments: object) -> None:
        if getattr(library, f"vit_{name}")(*arguments) != 0:
            sys.exit(library.vit_last_error().decode())

    model, options = ctypes.c_void_p(), LoadOptions(precision=PRECISIONS[precision])
    pixels, logits = (ctypes.c_float * (3 * SIDE * SIDE))(), (ctypes.c_float * 1000)()
    call("set_num_threads", threads)
    call("load_folder", bytes(weights), ctypes.byref(options), ctypes.byref(model))
    call("preprocess_file", model, bytes(image), pixels, ctypes.c_size_t(len(pixels)))
    return partial(
        call, "logits", model, pixels, ctypes.c_size_t(1), logits, ctypes.c_size_t(len(logits))
    )


def native_turn(weights: Path, image: Path, precision: str, threads: int) -> Sample:
    done = run_program(
        BUILD / "bench/latency_bench",
        *("--model", weights, "--precision", precision, "--device", "cpu", "--threads", threads),
        *("--seconds", SECONDS_A_TURN, "--json", image),
    )
    return Sample(json.loads(done.output)["median_ms"], done.mb)


def cold_turn(program: str, weights: Path, image: Path) -> Sample:
    done = run_program(sys.executable, "-c", program, weights, image)
    return Sample(1000 * done.seconds, done.mb)


def report(row: str, engines: dict[str, Turn | Peer], turns: int) -> None:
    """Compares each engine with the last one."""
    *bindings, (peer, theirs) = take_turns(engines, turns).items()
    for name, ours in bindings:
        print(
            f"{row}: {name} {ours['ms']:g} ms, {peer} {theirs['ms']:g} ms; "
            f"{theirs['ms'] / ours['ms']:.2f} times its speed",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    arguments = parse_arguments(parser, "latency: int8")
    rows = [f"latency: {precision}" for precision in PRECISIONS] + ["cold start"]
    rows = [row for row in rows if re.search(arguments.only, row)]
    if not rows:
        parser.error(f"no row matches '{arguments.only}'")
    if not SITE.is_dir():
        parser.error(f"there is no wheel in {SITE}; run make wheel")
    if not LIBVIT.exists():
        parser.error(f"there is no {LIBVIT}; run make bench-extras")
    sys.path.insert(0, str(SITE))
    os.environ["PYTHONPATH"] = str(SITE)
    weights, image = PUBLISHED["ViT-Base"].download(), arguments.image
    if arguments.prepare:
        return

    for row in rows:
        engines: dict[str, Turn | Peer]
        if row == "cold start":
            answers = {  # this also brings each side's files into the disk cache
                name: run_program(sys.executable, "-c", program, weights, image).output
                for name, program in FIRST_ANSWER.items()
            }
            if len(set(answers.values())) != 1:
                sys.exit(f"the answers differ: {answers}")
            engines = {
                name: partial(cold_turn, program, weights, image)
                for name, program in FIRST_ANSWER.items()
            }
        else:
            job = (weights, image, row.removeprefix("latency: "), arguments.threads)
            engines = {
                "wheel": Peer(partial(wheel_work, *job)),
                "libvit.so": Peer(partial(libvit_work, *job)),
                "latency_bench": partial(native_turn, *job),
            }
        report(row, engines, arguments.turns)


if __name__ == "__main__":
    main()
