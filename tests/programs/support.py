"""What the tests of the example programs share."""

import json
import os
import struct
import subprocess
import tempfile
import threading
import unittest
import zlib
from array import array
from http.server import ThreadingHTTPServer
from pathlib import Path

BUILD = Path(os.environ["VIT_BUILD_DIR"]).resolve()
SAMPLE = Path(__file__).resolve().parents[2] / "data" / "mnist-sample"
FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
MODELS = FIXTURES / "models"
IMAGE = FIXTURES / "pictures" / "rgb.png"
TUTORIAL = ["--preset", "tutorial"]
OUTPUTS = ["checkpoint.safetensors", "config.json", "model.safetensors", "report.html"]
EMULATOR = os.environ.get("VIT_EMULATOR")  # for a Windows build
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # these tests are of the CPU, also beside a GPU


def write_png(path, rows):
    """From rows of RGB bytes."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = struct.pack(">IIBBBBB", len(rows[0]) // 3, len(rows), 8, 2, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + bytes(row) for row in rows))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + pixels) + chunk(b"IEND")
    )


def read_tensors(path):
    """The fp32 tensors of a safetensors file, as flat lists."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    return {
        name: list(array("f", content[start:][slice(*entry["data_offsets"])]))
        for name, entry in header.items()
    }


class ProgramTest(unittest.TestCase):
    """Runs a program in a folder of its own."""

    program = "mnist_train"

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def public_data(self, name):
        folder = Path(os.environ.get("VIT_TEST_DATA", self.folder)) / name
        if not folder.exists():
            self.skipTest(f"needs $VIT_TEST_DATA/{name}")
        return folder

    def needs_the_hub(self):
        if not os.environ.get("VIT_TEST_HUB"):
            self.skipTest("downloads a model, which VIT_TEST_HUB=1 allows")

    def needs_precision(self, precision):
        flags = ["--model", MODELS / "vit", "--precision", precision, IMAGE]
        _, errors = self.start(*flags, program="classify").communicate()
        if "cannot compute in" in errors:
            self.skipTest(errors.strip())

    def needs_libcurl(self):
        if os.environ.get("VIT_WITHOUT_HTTP"):
            self.skipTest("this build has no libcurl")

    def needs_tokenizers(self):
        if os.environ.get("VIT_WITHOUT_TOKENIZERS"):
            self.skipTest("this build has no SentencePiece or no utf8proc")

    def serve_with(self, handler):
        """Starts a server on the loopback address, and returns its URL."""
        self.needs_libcurl()
        os.environ["no_proxy"] = "127.0.0.1"
        handler.log_message = lambda *_: None
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    def needs_full_speed(self):
        if os.environ.get("VIT_SANITIZED"):
            self.skipTest("too long a run for a build with sanitizers")

    def start(self, *flags, program=None, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        program = program or self.program
        path = BUILD / ("bench" if program.endswith("_bench") else "examples") / program
        command = [*([EMULATOR, f"{path}.exe"] if EMULATOR else [path]), *map(str, flags)]
        process = subprocess.Popen(command, cwd=self.folder, encoding="utf-8", **(pipes | options))
        self.addCleanup(process.kill)
        return process

    def succeed(self, *flags, **options):
        """Expects success, and returns the output."""
        process = self.start(*flags, **options)
        output, errors = process.communicate()
        self.assertEqual((process.returncode, errors), (0, ""))
        return output

    def check_refused(self, cause, *flags, **options):
        process = self.start(*flags, **options)
        _, errors = process.communicate()
        self.assertEqual(process.returncode, 1, errors)
        self.assertRegex(errors, rf"\A{self.program}: .*\n\Z")
        self.assertIn(cause, errors)

    def metrics(self, *flags):
        (self.folder / "metrics.jsonl").unlink(missing_ok=True)
        self.succeed(*flags, "--metrics", "metrics.jsonl")
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def content(self, path):
        return (self.folder / path).read_bytes()

    def files_in(self, path):
        return sorted(file.name for file in (self.folder / path).iterdir() if file.name != ".lock")
