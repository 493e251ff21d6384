"""Times `image_train --freeze` beside one pass of `classify`, and scores it beside scikit-learn."""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from job import BUILD
from sklearn.linear_model import LogisticRegressionCV
from turns import run_program

TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def copy_images(source: Path, target: Path, each: int) -> None:
    """The first images of each class, without any that has the same bytes as one before."""
    seen = {file.read_bytes() for file in target.parent.glob("*/*/*")}
    for folder in sorted(path for path in source.iterdir() if path.is_dir()):
        (target / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[:each]:
            if file.read_bytes() not in seen:
                seen.add(file.read_bytes())
                shutil.copy(file, target / folder.name)


def compare(data: Path, model: str, precision: str) -> str:
    """The cells of one row. `data` has train/ and val/."""
    flags = ["--device", "cpu", "--precision", precision]
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        ours = run_program(
            *[BUILD / "examples/image_train", *flags, "--model", model, "--data", data, "--freeze"],
            *["--out", work / "run", "--metrics", work / "metrics"],
        )
        accuracy = json.loads((work / "metrics").read_text())["test_accuracy"]
        # The saved model embeds as its head saw it; a new head can change the pooling.
        one_pass = run_program(
            *[BUILD / "examples/classify", *flags, "--model", work / "run", "--json"],
            *["--embed-out", work / "all.npy", data],
        )
        embeddings = np.load(work / "all.npy")

    files = [Path(json.loads(line)["file"]) for line in one_pass.output.splitlines()]
    labels = np.array([file.parent.name for file in files])
    trains = np.array([file.parent.parent.name == "train" for file in files])
    smallest_class = np.unique(labels[trains], return_counts=True)[1].min()
    start = time.perf_counter()
    peer = LogisticRegressionCV(
        cv=min(5, smallest_class),
        max_iter=1000,
        scoring="accuracy",
        l1_ratios=(0,),
        use_legacy_attributes=False,
    ).fit(embeddings[trains], labels[trains])
    seconds = time.perf_counter() - start
    return (
        f"{trains.sum()} + {(~trains).sum()} | {ours.seconds:.1f} s | {one_pass.seconds:.1f} s | "
        f"{ours.seconds / one_pass.seconds:.2f}× | {accuracy:.1%} | "
        f"{peer.score(embeddings[~trains], labels[~trains]):.1%} in {seconds:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a folder of images for each class")
    parser.add_argument("validation", type=Path, help="the same classes")
    parser.add_argument("--models", nargs="+", default=[TINY, "facebook/dinov2-small"])
    parser.add_argument("--images", type=int, nargs="+", default=[10, 40], help="a class, to train")
    parser.add_argument("--validation-images", type=int, default=30, help="a class")
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()

    print("| Model | Images | `--freeze` | One pass | Ratio | Accuracy | LogisticRegressionCV |")
    print("| --- " * 7 + "|")
    for each in args.images:
        with tempfile.TemporaryDirectory() as name:
            data = Path(name)
            copy_images(args.train, data / "train", each)
            copy_images(args.validation, data / "val", args.validation_images)
            for model in args.models:
                print(f"| {model} | {compare(data, model, args.precision)} |", flush=True)


if __name__ == "__main__":
    main()
