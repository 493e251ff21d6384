"""A model trained here gives the same answers in timm and in transformers. Needs both."""

import gzip
import unittest

import timm
import torch
from support import SAMPLE, TUTORIAL, ProgramTest
from transformers import AutoModelForImageClassification


def sample_test_set():
    def payload(name, header_bytes):
        content = bytearray(gzip.decompress((SAMPLE / name).read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)

    images = payload("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / 255
    return images, payload("t10k-labels-idx1-ubyte.gz", 8).long()


class Tests(ProgramTest):
    def test_timm_and_transformers_get_our_test_loss(self):
        # 49 * (32 / 49) rounds to just below 32.
        shape = ["--embed-dim", 49, "--heads", 7, "--depth", 2, "--mlp-dim", 32]
        regularised = ["--dropout", 0.1, "--drop-path", 0.1]
        ours = self.metrics(*TUTORIAL, *shape, *regularised, "--out", "model")[-1]
        images, labels = sample_test_set()
        folder = self.folder / "model"
        with torch.no_grad():
            in_timm = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(images)
            wrapped = AutoModelForImageClassification.from_pretrained(folder).eval()
            for logits in (in_timm, wrapped(images).logits):
                loss = torch.nn.functional.cross_entropy(logits, labels).item()
                self.assertAlmostEqual(loss, ours["test_loss"], delta=1e-5)


if __name__ == "__main__":
    unittest.main()
