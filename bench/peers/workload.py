"""What every framework is asked to do in the MNIST benchmark."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SIDE = 28
CLASSES = 10


@dataclass(frozen=True)
class Workload:
    """A model's shape and the batch size."""

    patch: int
    width: int
    depth: int
    heads: int
    mlp: int
    batch: int

    @property
    def grid(self) -> int:
        return SIDE // self.patch

    def flags(self) -> list[str]:
        """The same workload as flags of mnist_train."""
        return (
            f"--patch {self.patch} --embed-dim {self.width} --depth {self.depth} "
            f"--heads {self.heads} --mlp-dim {self.mlp} --batch-size {self.batch}"
        ).split()


def read_training_set(folder: Path) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Images [N, 1, 28, 28] in 0..1 and labels [N], from gzipped IDX files."""

    def payload(name: str, header_bytes: int) -> NDArray[np.uint8]:
        content = gzip.decompress((folder / name).read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    pixels = payload("train-images-idx3-ubyte.gz", 16).reshape(-1, 1, SIDE, SIDE)
    labels = payload("train-labels-idx1-ubyte.gz", 8)
    return pixels.astype(np.float32) / np.float32(255), labels.astype(np.int64)
