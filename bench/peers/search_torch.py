"""The Python side of search.py: what a user of transformers and NumPy would write.

Each function imports what it needs itself, because a whole process is timed.
"""

import os
import sys
from pathlib import Path
from typing import Any


def index(model: str, photos: str, out: str) -> None:
    import numpy as np
    import torch
    from PIL import Image
    from torch.utils.data import DataLoader
    from transformers import AutoImageProcessor, SiglipVisionModel

    processor = AutoImageProcessor.from_pretrained(model)
    tower = SiglipVisionModel.from_pretrained(model)

    def load(files: list[Path]) -> Any:  # noqa: ANN401
        images = [Image.open(file).convert("RGB") for file in files]
        return processor(images=images, return_tensors="pt")["pixel_values"]

    files = sorted(Path(photos).iterdir())
    workers = len(os.sched_getaffinity(0))
    batches = DataLoader(files, batch_size=8, num_workers=workers, collate_fn=load)
    with torch.inference_mode():
        rows = torch.cat([tower(pixel_values=batch).pooler_output for batch in batches])
    np.save(Path(out, "embeddings.npy"), torch.nn.functional.normalize(rows).numpy())


def query(model: str, folder: str, text: str) -> None:
    import numpy as np
    import torch
    from transformers import AutoTokenizer, SiglipTextModel

    tokens = AutoTokenizer.from_pretrained(model)([text], padding="max_length", return_tensors="pt")
    with torch.inference_mode():
        embedding = SiglipTextModel.from_pretrained(model)(tokens["input_ids"]).pooler_output
    rows = np.load(Path(folder, "embeddings.npy"), mmap_mode="r")
    files = np.load(Path(folder, "files.npy"), mmap_mode="r")
    scores = rows @ torch.nn.functional.normalize(embedding)[0].numpy()
    best = np.argpartition(-scores, 10)[:10]
    for row in best[np.argsort(-scores[best])]:
        print(f"{scores[row]:7.4f}  {files['path'][row].decode()}")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
