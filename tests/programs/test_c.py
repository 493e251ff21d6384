"""The C interface, against `classify`."""

import ctypes
import os
import re
import subprocess
import unittest
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_void_p
from pathlib import Path

import libvit
from libvit import LIBRARY, OUTPUTS, PRECISIONS, File, Info, LibraryTest, Options, Pixels, floats
from support import IMAGE, MODELS, read_tensors, write_png

HEADER = Path(__file__).resolve().parents[2] / "bindings" / "c" / "vit.h"
FILES = [IMAGE.with_name(name) for name in ("rgb.png", "grey.jpg", "turned6.jpg")]
VIT = bytes(MODELS / "vit")


def files_in_memory(contents):
    return (File * len(contents))(*(File(name, data, len(data)) for name, data in contents))


class Tests(LibraryTest):
    def check_embeddings(self, model, /, *flags, **options):
        found = self.infer("embeddings", model, FILES)
        answers = self.answers(*flags, files=FILES, **options)
        self.check_close(found, [value for answer in answers for value in answer["embedding"]])
        return found

    def test_c_outputs_and_labels_are_those_of_classify(self):
        model = self.load()
        self.check_embeddings(model)
        answers = self.answers("--logits", files=FILES)
        logits = [value for answer in answers for value in answer["logits"]]
        self.check_close(self.infer("logits", model, FILES), logits)
        scores, label = self.infer("scores", model, FILES), c_char_p()
        for row, answer in enumerate(answers):
            for entry in answer["top"]:
                self.check_close([scores[3 * row + entry["index"]]], [entry["probability"]])
                self.call("get_label", model, entry["index"], byref(label))
                self.assertEqual(label.value.decode(), entry["label"])

    def test_c_text_gives_the_embeddings_and_the_head_of_transformers(self):
        if os.environ.get("VIT_WITHOUT_TOKENIZERS"):
            self.skipTest("this build has no SentencePiece or no utf8proc")
        expected = read_tensors(MODELS / "encoder_outputs.safetensors")
        contents = [(os.fsencode(f.name), f.read_bytes()) for f in (MODELS / "clip").iterdir()]
        for name, text in (
            ("siglip", self.open_with("text_load", bytes(MODELS / "siglip"), None)),
            (
                "clip",
                self.open_with("text_load_memory", files_in_memory(contents), len(contents), None),
            ),
        ):
            width = ctypes.c_size_t()
            self.call("text_embedding_dim", text, byref(width))
            one = (c_char_p * 1)(b"a photo of a ant.")
            found = self.filled(width.value, "text_embeddings", text, one, 1)
            self.check_close(found, expected[f"{name}.texts"][: width.value])

            model, labels = self.load(MODELS / name), (c_char_p * 3)(b"ant", b"honey bee", b"wasp")
            self.fails("has no", "set_zero_shot_head", model, text, labels, 3, b"a photo")
            self.fails("null", "set_zero_shot_head", model, None, labels, 3, None)
            self.fails("null", "text_embeddings", text, (c_char_p * 1)(), 1, floats([0] * 9), 9)
            self.call("set_zero_shot_head", model, text, labels, 3, None)
            logits = self.infer("logits", model, FILES[:1])
            self.check_close(logits, expected[f"{name}.zero_shot"])
        self.fails("no text tower", "text_load", VIT, None, byref(c_void_p()))

    def test_c_shapes_and_tokens(self):
        model = self.load()
        info = self.info(model)
        self.assertEqual([getattr(info, name) for name in Info.SIZES], [3, 12, 12, 3, 8, 10, 8])
        self.assertEqual((info.device, info.precision), (b"cpu", PRECISIONS["fp32"]))
        tokens = self.infer("tokens", model, FILES)
        class_tokens = [value for row in range(3) for value in tokens[80 * row : 80 * row + 8]]
        self.check_close(class_tokens, self.infer("embeddings", model, FILES))

    def test_c_model_without_a_head(self):
        model = self.load(MODELS / "dinov2_backbone")
        self.assertEqual(self.info(model).classes, 0)
        self.check_embeddings(model, model="dinov2_backbone")
        self.infer("tokens", model)
        array = floats([0] * 9999)
        for output in ("logits", "scores"):
            self.fails("no head", output, model, array, 1, array, len(array))

    def test_c_loads_folders_and_memory(self):
        expected = self.infer("logits", self.load())
        contents = [(file.name.encode(), file.read_bytes()) for file in (MODELS / "vit").iterdir()]
        files = files_in_memory(contents)
        from_memory = self.open_with("load_memory", files, len(files), None)
        for _, data in contents:
            ctypes.memset(data, 0, len(data))
        from_folder = self.open_with("load_folder", VIT, None)
        for model in (from_memory, from_folder, self.load(device=b"auto", map_weights=1)):
            self.assertEqual(self.infer("logits", model), expected)

    def test_c_bf16(self):
        self.check_precision("bf16")

    def test_c_int8(self):
        self.check_precision("int8")

    def check_precision(self, name):
        self.needs_precision(name)
        model = self.load(precision=PRECISIONS[name])
        self.assertEqual(self.info(model).precision, PRECISIONS[name])
        self.check_embeddings(model, "--precision", name)

    def test_c_image_size_and_token_merging(self):
        model = self.load()
        self.call("set_image_size", model, 24, 32)
        self.assertEqual((self.info(model).height, self.info(model).width), (24, 32))
        plain = self.check_embeddings(model, "--image-size", "24x32")
        self.call("set_token_merging", model, 0.05)
        merged = self.check_embeddings(model, "--image-size", "24x32", "--merge-tokens", 0.05)
        self.assertNotEqual(merged, plain)
        self.infer("tokens", model)

    def test_c_bytes_and_pixels_preprocess_like_a_file(self):
        model, file = self.load(), self.folder / "image.png"
        colour = [[(9 * x, 13 * y, x * y % 256) for x in range(17)] for y in range(14)]
        grey = [[(pixel[2],) * 3 for pixel in row] for row in colour]
        for image, layout, channels in (
            (colour, libvit.RGB, (0, 1, 2)),
            (colour, libvit.BGR, (2, 1, 0)),
            (colour, libvit.RGBA, (0, 1, 2, 0)),
            (colour, libvit.BGRA, (2, 1, 0, 0)),
            (grey, libvit.GREY, (0,)),
        ):
            write_png(file, [[value for pixel in row for value in pixel] for row in image])
            expected, content = self.preprocess(model, "file", bytes(file)), file.read_bytes()
            self.assertEqual(self.preprocess(model, "bytes", content, len(content)), expected)
            rows = [bytes(pixel[c] for pixel in row for c in channels) for row in image]
            dense = ctypes.create_string_buffer(b"".join(rows))
            bottom_up = ctypes.create_string_buffer(b"gap".join(reversed(rows)))
            step = len(rows[0]) + 3
            for data, offset, stride in ((dense, 0, 0), (bottom_up, 13 * step, -step)):
                view = Pixels(ctypes.addressof(data) + offset, 17, 14, stride, layout)
                self.assertEqual(self.preprocess(model, "pixels", view), expected)

    def test_c_threads_share_a_model_and_keep_their_own_errors(self):
        model = self.load()
        self.call("set_image_size", model, 32, 32)
        self.addCleanup(self.call, "set_num_threads", self.library.vit_num_threads())
        self.call("set_num_threads", 3)
        self.assertEqual(self.library.vit_num_threads(), 3)
        expected = [self.infer("logits", model, [file]) for file in FILES]
        self.fails("label 3 is out of range", "get_label", model, 3, byref(c_char_p()))

        def work(turn):
            self.check_close(self.infer("logits", model, [FILES[turn % 3]]), expected[turn % 3])
            self.fails(f"label {turn} is", "get_label", model, turn, byref(c_char_p()))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(10, 200)))
        self.assertIn(b"label 3 is", self.library.vit_last_error())

    def test_c_every_null_pointer_is_an_error(self):
        model, image, out = self.load(), floats([0] * 432), floats([0] * 432)
        handle, content = byref(c_void_p()), IMAGE.read_bytes()
        calls = {
            "load": [VIT, None, handle],
            "load_folder": [VIT, None, handle],
            "load_memory": [files_in_memory([(b"config.json", b"{}")]), 1, None, handle],
            "get_info": [model, Info()],
            "get_label": [model, 0, byref(c_char_p())],
            "set_image_size": [model, 12, 12],
            "set_token_merging": [model, 0],
            "preprocess_file": [model, bytes(IMAGE), out, 432],
            "preprocess_bytes": [model, content, len(content), out, 432],
            "preprocess_pixels": [model, Pixels(ctypes.addressof(image), 4, 4), out, 432],
            **{output: [model, image, 1, out, 432] for output in OUTPUTS},
        }
        for name, arguments in calls.items():
            for at, argument in enumerate(arguments):
                if not isinstance(argument, int | None):
                    self.fails("is null", name, *arguments[:at], None, *arguments[at + 1 :])
        self.fails("null", "preprocess_pixels", model, Pixels(None, 4, 4), out, 432)
        for file in (File(None, b"{}", 2), File(b"config.json", None, 2)):
            self.fails("is null", "load_memory", byref(file), 1, None, handle)
        self.library.vit_free(None)

    def test_c_failed_loads_give_no_model(self):
        def refused(cause, name, *arguments, **options):
            model = c_void_p(1)
            self.fails(cause, name, *arguments, byref(model), **options)
            self.assertIsNone(model.value)

        refused("there is no folder", "load", bytes(self.folder / "absent"), None)
        refused("config.json", "load_folder", bytes(self.folder), None)
        refused("not a vit_precision", "load", VIT, Options(precision=4))
        for device in (b"cuda", b"abacus"):
            refused("", "load", VIT, Options(device=device), status=libvit.NO_DEVICE)
        files = files_in_memory([(b"config.json", b"{")] * 2)
        refused("config.json", "load_memory", files, 1, None)
        refused("given twice", "load_memory", files, 2, None)

    def test_c_bad_arguments_are_errors_and_write_nothing(self):
        model, image, out = self.load(), floats([0] * 432), floats([7] * 432)
        for output, count in zip(OUTPUTS, (3, 3, 8, 80), strict=True):
            self.fails(f"has {count} floats", output, model, image, 1, out, count - 1)
            self.fails("batch is 0", output, model, image, 0, out, 432)
            for batch in (10**6, 2**39, 2**64 - 1):
                self.fails("", output, model, image, batch, out, 432)
        self.fails("has 432 floats", "preprocess_file", model, bytes(IMAGE), out, 431)
        self.fails("absent.png", "preprocess_file", model, b"absent.png", out, 432)
        for size in (0, 40):
            self.fails("the image", "preprocess_bytes", model, IMAGE.read_bytes(), size, out, 432)
        for cause, *layout in (
            ("0 by 4 pixels", 0, 4),
            ("height is too large", 4, 2**64 - 1),
            ("stride", 4, 4, 11),
            ("not a vit_pixel_format", 4, 4, 0, 5),
        ):
            view = Pixels(ctypes.addressof(image), *layout)
            self.fails(cause, "preprocess_pixels", model, view, out, 432)
        self.assertEqual(out[:], [7] * 432)
        self.fails("between 1 and", "set_num_threads", 0)
        self.fails("set_image_size", "set_image_size", model, 0, 12)
        for share in (-0.1, 1, float("nan")):
            self.fails("set_token_merging", "set_token_merging", model, share)
        self.check_embeddings(model)

    def test_c_library_exports_the_header_and_needs_no_cuda(self):
        declared = re.findall(r"^\w[\w *]* (vit_\w+)\(", HEADER.read_text(), re.MULTILINE)
        symbols = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARY], text=True)
        self.assertCountEqual([line.split()[-1] for line in symbols.splitlines()], declared)
        dynamic = subprocess.check_output(["readelf", "--dynamic", LIBRARY], text=True)
        major, minor, _ = self.library.vit_version().decode().split(".")
        self.assertIn(f"[libvit.so.{major}.{minor}]", dynamic)
        self.assertIn("NODELETE", dynamic)
        self.assertNotRegex(dynamic, r"\[lib(cuda|cublas|nccl|mpi)")


if __name__ == "__main__":
    unittest.main()
