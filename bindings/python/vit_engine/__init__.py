"""Inference with Vision Transformers.

    model = vit_engine.load("google/vit-base-patch16-224")
    model.classify("cat.jpg")

An image is a path, a file's bytes, a PIL image or a uint8 array [H, W, C] in RGB order. A model
takes one image, a list of them, or a preprocessed float32 array [B, C, H, W]. For one image, the
result has no batch dimension.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._core import Error
from ._inputs import Batches, File, Floats, Image, Images, checked_path

if TYPE_CHECKING:
    import PIL.Image

__all__ = [
    "Error",
    "Model",
    "Prediction",
    "TextEncoder",
    "load",
    "load_text",
    "num_threads",
    "set_num_threads",
]


@dataclass(frozen=True)
class Prediction:
    """A class and its score. `index` is its place in `Model.labels`."""

    label: str
    score: float
    index: int


class Model:
    """A model from `load`. Many threads may call it at once."""

    def __init__(self, native: _core.Model) -> None:
        self._native = native
        self._labels = tuple(native.labels)

    def __repr__(self) -> str:
        return (
            f"<vit_engine.Model: input {list(self.input_shape)}, {len(self.labels)} classes, "
            f"{self.precision} on {self.device}>"
        )

    def __reduce__(self) -> str:
        raise TypeError("a vit_engine.Model cannot be pickled; call load in each process")

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes' names. Empty if the model has no head."""
        return self._labels

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The channels, height and width of a preprocessed image."""
        return self._native.input_shape

    @property
    def precision(self) -> str:
        return self._native.precision

    @property
    def device(self) -> str:
        return self._native.device

    # The order matters: a str is also a Sequence[str], and Pillow's type may be Any.
    @overload
    def classify(self, images: NDArray[Any], top: int = 5) -> list[Any]: ...
    @overload
    def classify(self, images: File, top: int = 5) -> list[Prediction]: ...  # type: ignore[overload-overlap]
    @overload
    def classify(
        self, images: Sequence[Image | NDArray[Any]], top: int = 5
    ) -> list[list[Prediction]]: ...
    @overload
    def classify(self, images: PIL.Image.Image, top: int = 5) -> list[Prediction]: ...

    def classify(self, images: Images, top: int = 5) -> list[Any]:
        """Each image's `top` classes, best first."""
        if operator.index(top) < 1:
            raise ValueError(f"top must be at least 1, not {top}")
        classes = self._classes("classify")
        if self._native.is_regression:
            raise Error("classify: this is a regression model; scores gives its values")
        batches = Batches(self._native, images)
        answers: list[list[Prediction]] = []
        for _, batch in batches:
            logits, scores = np.empty((2, len(batch), classes), np.float32)
            self._native.logits(batch, logits)
            self._native.scores(logits, scores)
            for row, own in zip(logits, scores, strict=True):
                if not np.isfinite(row).all():
                    raise Error(f"the model's output for image {len(answers)} is not finite")
                best = np.argsort(-row, kind="stable")[:top].tolist()  # scores can round to a tie
                answers.append([Prediction(self._labels[i], float(own[i]), i) for i in best])
        return answers[0] if batches.is_single else answers

    def logits(self, images: Images) -> Floats:
        """The head's outputs, [B, classes]."""
        return self._run(self._native.logits, images, self._classes("logits"))

    def scores(self, images: Images) -> Floats:
        """[B, classes]: a softmax, sigmoids or regression values, as the model's config says."""
        return self._run(self._native.predict, images, self._classes("scores"))

    def embed(self, images: Images) -> Floats:
        """What the head sees, [B, width]; for a backbone, the class token."""
        return self._run(self._native.embed, images, self._native.embedding_width)

    def features(self, images: Images) -> Floats:
        """All tokens, [B, N, D]: any class token and registers, then the patches."""
        return self._run(self._native.features, images, *self._native.features_shape)

    def preprocess(self, images: Images) -> Floats:
        """The model's input, [B, C, H, W], resized and normalised by its own settings."""
        return self._run(lambda batch, out: np.copyto(out, batch), images, *self.input_shape)

    def _classes(self, who: str) -> int:
        if not self._labels:
            raise Error(f"{who}: this model has no head; embed gives its embeddings")
        return len(self._labels)

    def _run(self, step: Callable[[Floats, Floats], None], images: Images, *shape: int) -> Floats:
        batches = Batches(self._native, images)
        result = np.empty(shape if batches.is_single else (batches.count, *shape), np.float32)
        rows = result[None] if batches.is_single else result
        for first, batch in batches:
            step(batch, rows[first : first + len(batch)])
        return result


class TextEncoder:
    """The text tower of CLIP or SigLIP, from `load_text`. Many threads may call it at once."""

    _BATCH = 64  # Ctrl-C takes effect between batches

    def __init__(self, native: _core.TextEncoder) -> None:
        self._native = native

    def embed(self, texts: str | Sequence[str]) -> Floats:
        """[B, width], or [width] for one text, to compare with `Model.embed` by their cosine."""
        strings = _strings("texts", [texts] if isinstance(texts, str) else texts)
        rows = np.empty((len(strings), self._native.embedding_width), np.float32)
        for first in range(0, len(strings), self._BATCH):
            part = slice(first, first + self._BATCH)
            self._native.embed(strings[part], rows[part])
        return rows[0].copy() if isinstance(texts, str) else rows


def _strings(name: str, given: Sequence[str]) -> list[str]:
    strings = list(given)
    if isinstance(given, str) or not all(isinstance(one, str) for one in strings):
        raise TypeError(f"{name} must be a list of str")
    return strings


def _find(
    name: str | os.PathLike[str], map_weights: bool | None, *, with_text: bool
) -> tuple[Path | str, bool]:
    """The model's folder, and whether to map its weights."""
    path = checked_path(name)
    on_hub = isinstance(name, str) and not os.path.isdir(name)
    folder = _core.find_model(path, with_text) if on_hub else path
    return folder, on_hub if map_weights is None else map_weights


def load(
    name: str | os.PathLike[str],
    *,
    precision: Literal["fp32", "bf16", "int8"] | None = None,
    device: Literal["cpu", "cuda", "auto"] = "cpu",
    merge_tokens: float = 0.0,
    map_weights: bool | None = None,
    labels: Sequence[str] | None = None,
    template: str = _core.DEFAULT_TEMPLATE,
) -> Model:
    """Opens a model's folder, or "owner/name[@revision]" on the Hugging Face hub.

    A path object is always a folder. `precision` is by default fp32, or int8 for an int8 folder.
    `merge_tokens` is the share of the work to save by merging similar tokens, which changes the
    outputs. With `map_weights`, the weights' file must not be overwritten in place while the model
    lives; by default only the hub's files are mapped.

    `labels` make a whole CLIP or SigLIP a classifier; each stands for the `{}` in `template`.
    """
    folder, mapped = _find(name, map_weights, with_text=labels is not None)
    model = _core.load(folder, precision, device, mapped)
    if labels is not None:
        text = _core.load_text(folder, "fp32", device, mapped)
        text.set_zero_shot_head(model, _strings("labels", labels), template)
    model.set_token_merging(merge_tokens)
    return Model(model)


def load_text(
    name: str | os.PathLike[str],
    *,
    precision: Literal["fp32", "bf16", "int8"] | None = None,
    device: Literal["cpu", "cuda", "auto"] = "cpu",
    map_weights: bool | None = None,
) -> TextEncoder:
    """Opens the text tower of a whole CLIP or SigLIP. The arguments are those of `load`."""
    folder, mapped = _find(name, map_weights, with_text=True)
    return TextEncoder(_core.load_text(folder, precision, device, mapped))


def num_threads() -> int:
    """The most threads that one call uses. It starts at the number of available cores."""
    return _core.num_threads()


def set_num_threads(threads: int) -> None:
    """Sets `num_threads` for every model in this process."""
    _core.set_num_threads(threads)
