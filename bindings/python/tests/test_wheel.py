"""Tests the installed wheel. `make test-wheel` builds it, and runs this outside the checkout."""

import importlib.metadata
import importlib.util
import io
import itertools
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import tracemalloc
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from textwrap import dedent

import numpy as np
import vit_engine
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

FIXTURES = Path(__file__).resolve().parents[3] / "tests/fixtures"
MODELS, PICTURES = FIXTURES / "models", FIXTURES / "pictures"
PNG = PICTURES / "rgb.png"
PIXELS = np.asarray(Image.open(io.BytesIO(PNG.read_bytes())))
METHODS = ("logits", "scores", "embed", "features", "preprocess")
linux_only = unittest.skipUnless(sys.platform == "linux", "needs Linux")


def read_tensors(file):
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return {
        name: np.frombuffer(content[start:][slice(*entry["data_offsets"])], "<f4").reshape(
            entry["shape"]
        )
        for name, entry in json.loads(content[8:start]).items()
    }


REFERENCES = read_tensors(MODELS / "outputs.safetensors")
REFERENCES |= read_tensors(MODELS / "encoder_outputs.safetensors")


def reference(name):
    """What transformers or timm gave for rgb.png."""
    return REFERENCES[name]


def assert_close(actual, expected):
    assert_allclose(actual, expected, atol=1e-4, rtol=0, strict=True)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


class Case(unittest.TestCase):
    def setUp(self):
        self.addCleanup(vit_engine.set_num_threads, vit_engine.num_threads())
        vit_engine.set_num_threads(2)  # so a batch has 8 images
        self.model = vit_engine.load(MODELS / "vit")
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def with_config(self, **changes):
        folder = shutil.copytree(MODELS / "vit", self.folder / "model", dirs_exist_ok=True)
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return vit_engine.load(folder, map_weights=False)

    def start(self, code, **environment):
        """Another Python, in which MODEL and PNG are paths."""
        code = f"MODEL, PNG = {str(MODELS / 'vit')!r}, {str(PNG)!r}\n{dedent(code)}"
        inherited = {key: value for key, value in os.environ.items() if key == "PYTHONPATH"}
        process = subprocess.Popen(
            [sys.executable, "-c", code],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=inherited | {"HOME": str(self.folder), "HF_HUB_OFFLINE": "1"} | environment,
        )
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    def output(self, code, **environment):
        process = self.start(code, **environment)
        output, errors = process.communicate(timeout=300)
        self.assertEqual(process.returncode, 0, errors)
        return output.strip()


class Outputs(Case):
    def test_every_family_matches_its_own_library(self):
        names = [folder.name for folder in MODELS.iterdir() if folder.is_dir()]
        self.assertTrue(names)
        for name in names:
            with self.subTest(name):
                model = vit_engine.load(MODELS / name)
                output = model.logits if model.labels else model.embed
                assert_close(model.preprocess([PNG]), reference(f"{name}.images"))
                methods = {"features": model.features, "embedding": model.embed, "output": output}
                kept = [key for key in methods if f"{name}.{key}" in REFERENCES]
                self.assertGreaterEqual(len(kept), 2)
                for key in kept:
                    assert_close(methods[key]([PNG]), reference(f"{name}.{key}"))

    def test_classify_ranks_the_softmax(self):
        expected = np.exp(reference("vit.output")[0])
        expected /= expected.sum()
        order = np.argsort(-expected).tolist()
        best = self.model.classify(PNG)
        self.assertEqual([each.index for each in best], order)
        self.assertEqual([each.label for each in best], [("ant", "bee", "wasp")[i] for i in order])
        assert_allclose([each.score for each in best], expected[order], atol=1e-5)
        assert_close(self.model.scores(PNG), expected)
        self.assertEqual(self.model.classify([PNG], top=2), [best[:2]])
        self.assertRaisesRegex(ValueError, "at least 1", self.model.classify, PNG, top=0)

    def test_scores_follow_the_problem_type(self):
        logits = reference("vit.output")
        model = self.with_config(problem_type="multi_label_classification")
        assert_close(model.scores([PNG]), 1 / (1 + np.exp(-logits)))
        model = self.with_config(problem_type="regression")
        assert_close(model.scores([PNG]), logits)
        self.assertRaisesRegex(vit_engine.Error, "regression", model.classify, PNG)

    def test_a_backbone_has_no_classes(self):
        model = vit_engine.load(MODELS / "dinov2_backbone")
        for method in (model.classify, model.logits, model.scores):
            self.assertRaisesRegex(vit_engine.Error, "no head", method, PNG)

    def test_one_image_and_none(self):
        self.assertEqual(self.model.classify([]), [])
        for name in METHODS:
            with self.subTest(name):
                method = getattr(self.model, name)
                one, listed, none = method(PNG), method([PNG]), method([])
                assert_array_equal(one, listed[0], strict=True)
                assert_array_equal(none, listed[:0], strict=True)
                self.assertTrue(one.flags.owndata and listed.flags.owndata)

    def test_long_lists_keep_their_order(self):
        images = noise(21, 9, 14, 3)
        expected = np.stack([self.model.logits(image) for image in images])
        for form in (images, list(images), tuple(images), self.model.preprocess(images)):
            assert_close(self.model.logits(form), expected)
            best = [each[0].score for each in self.model.classify(form)]
            assert_close(np.float32(best), self.model.scores(form).max(1))

    def test_classify_refuses_outputs_that_are_not_finite(self):
        batch = self.model.preprocess([PNG] * 10)
        batch[9] = np.nan
        self.assertRaisesRegex(vit_engine.Error, "9 is not finite", self.model.classify, batch)


class Inputs(Case):
    def test_every_form_of_a_file_gives_the_same_input(self):
        files = [file for file in PICTURES.iterdir() if file.suffix not in (".txt", ".safetensors")]
        self.assertGreater(len(files), 20)
        for file in files:
            with self.subTest(file.name), Image.open(file) as image:
                expected, data = self.model.preprocess(file), file.read_bytes()
                for form in (str(file), data, bytearray(data), memoryview(data)):
                    assert_array_equal(self.model.preprocess(form), expected)
                levels = 3 if file.suffix == ".jpg" else 0  # the decoders round differently
                assert_allclose(self.model.preprocess(image), expected, atol=levels * 2 / 255)

    def test_pillow_modes(self):
        rgb = Image.fromarray(PIXELS)
        for mode in ("1", "L", "LA", "P", "PA", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV"):
            with self.subTest(mode):
                image = rgb.convert(mode)
                expected = self.model.preprocess(np.asarray(image.convert("RGB")))
                assert_array_equal(self.model.preprocess(image), expected)
        for mode in ("I", "F"):
            self.assertRaisesRegex(
                ValueError, "no fixed range", self.model.embed, rgb.convert(mode)
            )

    def test_arrays_of_any_layout(self):
        expected = self.model.preprocess(PNG)
        for array in (
            PIXELS,
            np.asfortranarray(PIXELS),
            PIXELS[::-1, :, ::-1].copy()[::-1, :, ::-1],
            PIXELS.repeat(2, axis=1)[:, ::2],
            np.dstack([PIXELS, noise(*PIXELS.shape[:2])]),
        ):
            assert_array_equal(self.model.preprocess(array), expected)
        grey = PIXELS[:, :, 0]
        for array in (grey, grey[:, :, None]):
            assert_array_equal(
                self.model.preprocess(array), self.model.preprocess(np.dstack([grey] * 3))
            )

    def test_preprocessed_arrays_of_any_layout(self):
        batch, expected = reference("vit.images"), reference("vit.output")  # read-only
        misaligned = np.frombuffer(b"\0" + batch.tobytes(), np.float32, offset=1)
        for array in (batch, np.asfortranarray(batch), misaligned.reshape(batch.shape)):
            assert_close(self.model.logits(array), expected)
        assert_close(self.model.logits(batch[0]), expected[0])

    def peak_bytes(self, images):
        """Of NumPy's and Python's allocations during a call."""
        tracemalloc.start()
        try:
            self.model.logits(images)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def test_a_preprocessed_batch_is_not_copied(self):
        vit_engine.set_num_threads(4)
        batch = self.model.preprocess([PNG] * 16)
        self.assertLess(self.peak_bytes(batch), batch.nbytes / 2)
        self.assertGreater(self.peak_bytes(np.asfortranarray(batch)), batch.nbytes)

    def test_memory_does_not_grow_with_a_list(self):
        image = Image.fromarray(noise(100, 100, 3))
        few = self.peak_bytes([image] * 24)
        self.assertLess(self.peak_bytes([image] * 240), 1.5 * few)

    def test_what_does_not_fit_is_refused(self):
        batch = reference("vit.images")
        for images, error, message in (
            (None, TypeError, "not NoneType"),
            (iter([PNG]), TypeError, "a list of those"),
            ([PNG, [PNG]], TypeError, "image 1: .* not list"),
            (batch.astype(np.float64), TypeError, "not float64"),
            (batch.astype(">f4"), TypeError, "not >f4"),
            (PIXELS.astype(np.uint16), TypeError, "not uint16"),
            ([batch[0]], TypeError, "one float32 array"),
            (PIXELS.astype(np.float32), ValueError, r"\[3, 12, 12\].*\[18, 27, 3\]"),
            (PIXELS.transpose(2, 0, 1), ValueError, r"\[3, 18, 27\]"),
            (PIXELS.ravel(), ValueError, "shape"),
            (PIXELS[:0], ValueError, "empty"),
            (f"{PNG}\0.txt", ValueError, "null"),
            ([PNG, self.folder / "first.png", "second.png"], vit_engine.Error, "first.png"),
            (os.fsdecode(b"caf\xe9.png"), vit_engine.Error, "caf"),
            ([PNG] * 9 + [PNG.read_bytes()[:200]], vit_engine.Error, "image 9: "),
            (b"", vit_engine.Error, "image 0: "),
        ):
            with self.subTest(message):
                self.assertRaisesRegex(error, message, self.model.embed, images)


class Loading(Case):
    def test_precision(self):
        self.assertEqual((self.model.precision, self.model.device), ("fp32", "cpu"))
        exact = self.model.features(PNG)
        for precision in ("bf16", "int8"):
            with self.subTest(precision):
                try:
                    model = vit_engine.load(MODELS / "vit", precision=precision)
                except vit_engine.Error as error:
                    self.assertIn(precision, str(error))
                    if sys.platform == "linux" and "VIT_CPU" not in os.environ:
                        needs = {"bf16": "avx512_bf16", "int8": "avx2"}[precision]
                        self.assertNotIn(needs, Path("/proc/cpuinfo").read_text().split())
                    self.skipTest(str(error))
                self.assertEqual(model.precision, precision)
                self.assertTrue(0 < np.abs(model.features(PNG) - exact).max() < 0.1)

    def test_a_path_object_is_never_a_hub_name(self):
        self.assertRaisesRegex(
            vit_engine.Error, "cannot read .*config.json", vit_engine.load, Path("runs/best")
        )

    def test_a_folder_may_be_overwritten_under_a_loaded_model(self):
        folder = shutil.copytree(MODELS / "vit", self.folder / "model")
        model = vit_engine.load(folder)
        weights = folder / "model.safetensors"
        weights.write_bytes(bytes(weights.stat().st_size))
        np.testing.assert_array_equal(model.logits(PNG), self.model.logits(PNG))

    def test_merged_patches_share_their_features(self):
        model = vit_engine.load(MODELS / "vit", merge_tokens=0.1)
        self.assertEqual(len(np.unique(self.model.features(PNG), axis=0)), 10)
        self.assertLess(len(np.unique(model.features(PNG), axis=0)), 10)

    def test_bad_settings_are_refused(self):
        folder, load = MODELS / "vit", vit_engine.load
        self.assertRaisesRegex(ValueError, "not 'fp16'", load, folder, precision="fp16")
        self.assertRaisesRegex(vit_engine.Error, "'tpu'", load, folder, device="tpu")
        self.assertRaises(vit_engine.Error, load, folder, merge_tokens=2)
        self.assertRaisesRegex(vit_engine.Error, "config.json", load, self.folder)
        self.assertRaisesRegex(vit_engine.Error, "between 1", vit_engine.set_num_threads, 0)
        self.assertRaisesRegex(TypeError, "call load", pickle.dumps, self.model)

    def test_a_hub_name_opens_from_the_cache(self):
        repository, commit = self.folder / "models--owner--tiny", "a" * 40
        shutil.copytree(MODELS / "vit", repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        code = "import vit_engine; print(*vit_engine.load('owner/tiny').labels)"
        self.assertEqual(self.output(code, HF_HUB_CACHE=str(self.folder)), "ant bee wasp")

    @linux_only
    def test_ctrl_c_ends_a_download(self):
        with socket.create_server(("127.0.0.1", 0)) as silent_hub:
            silent_hub.settimeout(60)
            process = self.start(
                """
                import signal, vit_engine
                signal.signal(signal.SIGINT, signal.default_int_handler)
                vit_engine.load("owner/tiny")
                """,
                HF_HUB_OFFLINE="0",
                HF_ENDPOINT=f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            )
            with silent_hub.accept()[0]:
                process.send_signal(signal.SIGINT)
                errors = process.communicate(timeout=30)[1]
        self.assertEqual(errors.splitlines()[-1], "KeyboardInterrupt")


class Processes(Case):
    def test_threads_share_a_model(self):
        images = noise(64, 9, 14, 3)
        with ThreadPoolExecutor(4) as pool:
            assert_close(
                np.stack(list(pool.map(self.model.embed, images))), self.model.embed(images)
            )

    def test_the_gil_is_released(self):
        """With this switch interval, another thread runs only when this one lets it."""
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1000)
        batch, go = self.model.preprocess([PNG]), threading.Event()
        other = threading.Thread(target=go.wait)
        other.start()
        go.set()
        for _ in range(100_000):
            if other not in threading.enumerate():
                return
            self.model.embed(batch)
        self.fail("the other thread never ran")

    @linux_only
    def test_a_fork_while_other_threads_compute(self):
        self.output("""
            import os, signal, threading, numpy as np, vit_engine
            vit_engine.set_num_threads(2)
            model = vit_engine.load(MODEL)
            expected, done = model.embed([PNG] * 8), threading.Event()
            def compute():
                while not done.is_set():
                    model.embed([PNG] * 8)
            threading.Thread(target=compute).start()
            def child():
                signal.alarm(60)
                assert np.allclose(model.embed([PNG] * 8), expected, atol=1e-5)
                assert vit_engine.num_threads() == 2
                os._exit(0)
            try:
                for _ in range(20):
                    assert os.waitpid(os.fork() or child(), 0)[1] == 0
            finally:
                done.set()
            assert vit_engine.num_threads() == 2
            """)

    @linux_only
    def test_a_fork_before_load_keeps_its_threads(self):
        output = self.output("""
            import multiprocessing, vit_engine
            vit_engine.set_num_threads(2)
            def work():
                return vit_engine.load(MODEL).embed([PNG] * 8).shape, vit_engine.num_threads()
            with multiprocessing.get_context("fork").Pool(1) as pool:
                print(pool.apply(work))
            """)
        self.assertEqual(output, "((8, 8), 2)")

    def test_exit_while_a_daemon_thread_computes(self):
        self.output("""
            import threading, time, vit_engine
            def compute(model):
                while True:
                    model.embed([PNG] * 8)
            threading.Thread(target=compute, args=[vit_engine.load(MODEL)], daemon=True).start()
            time.sleep(0.1)
            """)

    def assert_works_beside(self, other):
        """Each library is imported and used, in both orders."""
        ours = "import vit_engine; print(vit_engine.load(MODEL).logits([PNG] * 8)[0].tolist())"
        for order in itertools.permutations([ours, other]):
            logits = json.loads(self.output("\n".join(order)))
            assert_close(np.float32(logits), reference("vit.output")[0])

    def test_beside_opencv(self):
        self.assert_works_beside("import cv2; assert cv2.blur(cv2.imread(PNG), (3, 3)).any()")

    @unittest.skipUnless(importlib.util.find_spec("torch"), "no torch; make test-peers runs this")
    def test_beside_torch(self):
        self.assert_works_beside("import torch; x = torch.ones(300, 300); assert (x @ x).all()")

    def test_it_needs_only_numpy(self):
        self.assertEqual(importlib.metadata.requires("vit-engine"), ["numpy>=1.23"])
        self.output("""
            import sys
            sys.modules["PIL"] = None
            import vit_engine
            vit_engine.load(MODEL).classify([PNG, open(PNG, "rb").read()])
            """)


class Contents(unittest.TestCase):
    def test_the_wheel_holds_the_package_and_its_licences(self):
        files = [f for f in importlib.metadata.files("vit-engine") if f.suffix != ".pyc"]
        package = {f.name for f in files if not f.parts[0].endswith(".dist-info")}
        module = Path(vit_engine._core.__file__).name
        python = {"__init__.py", "_inputs.py", "_core.pyi", "py.typed"}
        self.assertEqual(package, python | {module, "libsentencepiece.so.0"})
        self.assertEqual(
            {f.parts[2] for f in files if f.parts[1] == "licenses"},
            {"LICENSE", "eigen", "nanobind", "nlohmann_json", "robin_map", "stb"}
            | {"sentencepiece", "utf8proc"},
        )
        self.assertLess(sum(f.size or 0 for f in files), 10e6)

    @linux_only
    def test_it_exports_only_its_entry_point(self):
        command = ["nm", "--dynamic", "--defined-only", vit_engine._core.__file__]
        lines = subprocess.check_output(command, text=True).splitlines()
        self.assertEqual([line.split()[-1] for line in lines], ["PyInit__core"])


class Adapters(Case):
    def test_an_adapter_finds_its_base_model(self):
        folder = shutil.copytree(FIXTURES / "adapters/new_head", self.folder / "adapter")
        config = folder / "adapter_config.json"
        base = {"base_model_name_or_path": str(MODELS / "vit")}
        config.write_text(json.dumps(json.loads(config.read_text()) | base))
        difference = vit_engine.load(folder).embed(PNG) - self.model.embed(PNG)
        self.assertGreater(np.abs(difference).max(), 0.01)


class Text(Case):
    def test_texts_and_labels_give_what_transformers_gives(self):
        texts = ["a photo of a ant.", "a photo of a honey bee.", "a photo of a wasp.", ""]
        for name in ("clip", "siglip"):
            expected = reference(f"{name}.texts")[:4]
            encoder = vit_engine.load_text(MODELS / name)
            assert_close(encoder.embed(texts * 20), np.tile(expected, (20, 1)))
            assert_close(encoder.embed(texts[1]), expected[1])
            self.assertEqual(encoder.embed([]).shape, (0, expected.shape[1]))

            logits = reference(f"{name}.zero_shot")
            model = vit_engine.load(MODELS / name, labels=["ant", "honey bee", "wasp"])
            assert_close(model.logits([PNG]), logits)
            self.assertEqual(model.classify(PNG)[0].label, model.labels[logits.argmax()])
            whole = vit_engine.load(MODELS / name, labels=texts[:3], template="{}")
            assert_close(whole.logits([PNG]), logits)

    def test_text_mistakes_are_named(self):
        with self.assertRaisesRegex(vit_engine.Error, "has no text tower"):
            vit_engine.load(MODELS / "vit", labels=["ant", "bee"])
        with self.assertRaisesRegex(TypeError, "labels must be a list of str"):
            vit_engine.load(MODELS / "clip", labels="ant")
        with self.assertRaisesRegex(TypeError, "texts must be a list of str"):
            vit_engine.load_text(MODELS / "clip").embed([b"ant"])


if __name__ == "__main__":
    unittest.main()
