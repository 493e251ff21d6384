"""What the tests of the example programs share."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

EXAMPLES = Path(os.environ["VIT_BUILD_DIR"]).resolve() / "examples"
SAMPLE = Path(__file__).resolve().parents[2] / "data" / "mnist-sample"
TUTORIAL = ["--preset", "tutorial"]
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # these tests are of the CPU, also beside a card


class ProgramTest(unittest.TestCase):
    """Runs mnist_train in a folder of its own."""

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def full_mnist(self):
        if "VIT_TEST_DATA" not in os.environ:
            self.skipTest("needs all of MNIST, in $VIT_TEST_DATA/mnist")
        return Path(os.environ["VIT_TEST_DATA"]) / "mnist"

    def needs_full_speed(self):
        if os.environ.get("VIT_SANITIZED"):
            self.skipTest("too long a run for a build with sanitizers")

    def start(self, *flags, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [EXAMPLES / "mnist_train", *map(str, flags)]
        process = subprocess.Popen(command, cwd=self.folder, text=True, **(pipes | options))
        self.addCleanup(process.kill)
        return process

    def train(self, *flags):
        """Expects success, and returns the output."""
        process = self.start(*flags)
        output, errors = process.communicate()
        self.assertEqual((process.returncode, errors), (0, ""))
        return output

    def check_refused(self, cause, *flags, **options):
        process = self.start(*flags, **options)
        _, errors = process.communicate()
        self.assertEqual(process.returncode, 1, errors)
        self.assertRegex(errors, r"\Amnist_train: .*\n\Z")
        self.assertIn(cause, errors)

    def metrics(self, *flags):
        self.train(*flags, "--metrics", "metrics.jsonl")
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def content(self, path):
        return (self.folder / path).read_bytes()

    def files_in(self, path):
        return sorted(file.name for file in (self.folder / path).iterdir() if file.name != ".lock")
