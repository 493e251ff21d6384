"""Times SigLIP, DINOv3 and EVA-02 beside OpenVINO, and rewrites docs/performance.md."""

import argparse
import json
import re
from functools import partial
from pathlib import Path

from cache import cached, code_of
from exports import openvino_int8, random_images, write_onnx
from job import BUILD, ROOT
from pages import figure, write_table
from runtimes import one_call
from turns import (
    SECONDS_A_TURN,
    Peer,
    Results,
    Sample,
    SavedResults,
    Turn,
    parse_arguments,
    run_program,
    take_turns,
)

SIGLIP = "google/siglip-base-patch16-224"
SIDE = 224
MODELS = {
    "SigLIP Base": SIGLIP,
    "DINOv3 Small": "vit_small_patch16_dinov3",
    "DINOv3 Base": "vit_base_patch16_dinov3",
    "EVA-02 Small": "eva02_small_patch14_224",
    "EVA-02 Base": "eva02_base_patch14_224",
}
PRECISIONS = ("fp32", "bf16", "int8")
RATIOS = (("fp32", "fp32"), ("bf16", "bf16"), ("int8", "bf16"), ("int8", "int8"))


def export(name: str, onnx: Path) -> None:
    """Writes the image tower as ONNX, and beside it as a model's folder."""
    import timm
    import torch
    from transformers import AutoImageProcessor, SiglipVisionModel

    if name == SIGLIP:
        model = SiglipVisionModel.from_pretrained(name)
        model.save_pretrained(onnx.parent)
        AutoImageProcessor.from_pretrained(name).save_pretrained(onnx.parent)
    else:
        model = timm.create_model(name, img_size=SIDE, num_classes=0, dynamic_img_size=False)
        model.pretrained_cfg["input_size"] = (3, SIDE, SIDE)
        timm.models.save_for_hf(model, onnx.parent, safe_serialization=True)

    class Embedding(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            output = self.model(images)
            return output["pooler_output"] if name == SIGLIP else output

    write_onnx(Embedding(), SIDE, onnx)


def latency_bench(folder: Path, precision: str, threads: int) -> Sample:
    done = run_program(
        BUILD / "bench/latency_bench",
        *("--model", folder, "--precision", precision, "--device", "cpu", "--threads", threads),
        *("--seconds", SECONDS_A_TURN, "--json", ROOT / "docs/images/attention.jpg"),
    )
    return Sample(json.loads(done.output)["median_ms"], done.mb)


def engines(name: str, threads: int) -> dict[str, Turn | Peer]:
    onnx = cached("model.onnx", [name, code_of("exports")], partial(export, name))
    images = random_images(1, SIDE)
    turns: dict[str, Turn | Peer] = {}
    for precision in PRECISIONS:
        file = openvino_int8(onnx, [], lambda: [images]) if precision == "int8" else onnx
        turns[f"vit {precision}"] = partial(latency_bench, onnx.parent, precision, threads)
        turns[f"OpenVINO {precision}"] = Peer(
            partial(one_call, "OpenVINO", file, precision, images, threads)
        )
    return turns


def table_row(title: str, results: Results) -> list[str]:
    ms = {engine: each["ms"] for engine, each in results.items()}
    times = [
        " / ".join(figure(ms[f"{runtime} {precision}"]) for precision in PRECISIONS)
        for runtime in ("vit", "OpenVINO")
    ]
    ratios = [f"{ms[f'OpenVINO {theirs}'] / ms[f'vit {ours}']:.2f}×" for ours, theirs in RATIOS]
    return [title, *times, *ratios]


def main() -> None:
    arguments = parse_arguments(argparse.ArgumentParser(description=__doc__), "DINOv3")
    saved = SavedResults("encoders.json")
    for title, name in MODELS.items():
        if re.search(arguments.only, title):
            turns = engines(name, arguments.threads)
            if not arguments.prepare:
                saved.add(title, take_turns(turns, arguments.turns))
    headings = [f"{runtime}, ms: {' / '.join(PRECISIONS)}" for runtime in ("vit", "OpenVINO")]
    headings += [ours if ours == theirs else f"{ours} beside {theirs}" for ours, theirs in RATIOS]
    rows = [table_row(title, results) for title, results in saved.rows.items()]
    write_table("performance.md", "encoders", [["At 224 px", *headings], *rows])


if __name__ == "__main__":
    main()
