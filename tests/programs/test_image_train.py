"""image_train, as a user runs it."""

import ctypes
import json
import os
import random
import shutil
import signal
import unittest
from array import array

from support import MODELS, OUTPUTS, ProgramTest, read_tensors, write_png

TINY = {"patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2, "dropout": 0}
SCRATCH = ["--data", "data", "--config", "tiny.json"]
FREEZE = ["--data", "data", "--model", MODELS / "timm_mean", "--freeze"]


class Tests(ProgramTest):
    program = "image_train"

    def setUp(self):
        super().setUp()
        (self.folder / "tiny.json").write_text(
            json.dumps({"num_classes": 2, "image_size": 8, "transformer_config": TINY})
        )
        self.random = random.Random(0)

    def add_class(self, path, count, red):
        """Wide noisy images. `red` gives the red of each of their 24 columns."""
        for i in range(count):
            rows = [
                [value for x in range(24) for value in (red(x), self.random.randrange(99), 50)]
                for _ in range(8)
            ]
            write_png(self.folder / "data" / path / f"{i}.png", rows)

    def config_of(self, folder):
        return json.loads(self.content(f"{folder}/config.json"))

    def test_image_train_learns_from_scratch_and_its_models_are_usable(self):
        self.add_class("<b>dark", 30, lambda _: 20)
        self.add_class("red", 30, lambda _: 240)
        (self.folder / "data" / "red" / "Thumbs.db").write_text("")
        output = self.succeed(
            *SCRATCH,
            "--epochs",
            15,
            "--batch-size",
            8,
            "--lr",
            0.005,
            "--mixup",
            0.2,
            "--out",
            "run",
        )
        for line in (
            "48 for training, 12 for validation",
            "0 hidden, 1 not images",
            "classes 2: <b>dark (24 + 6), red (24 + 6)\n",
            "crops of 0.05 to 1",
            "100.0%        6        6  red",
        ):
            self.assertIn(line, output)
        self.assertNotIn(b"<b>dark", self.content("run/report.html"))
        self.assertIn(b"As the model sees them", self.content("run/report.html"))
        self.assertRegex(
            self.succeed("--model", "run/best", "--top", 1, "data/red/0.png", program="classify"),
            r"%  red\n",
        )
        scoring = ["--data", "data", "--model", "run", "--eval-only"]
        self.assertIn("30       30  red", self.succeed(*scoring))
        self.assertIn("6        6  red", self.succeed(*scoring, "--val-share", 0.2))

    def test_image_train_sees_the_edges_with_pad_or_stretch_and_saves_the_choice(self):
        self.add_class("left", 20, lambda x: 255 * (x < 4))
        self.add_class("plain", 20, lambda _: 0)
        for resize, mode in (("crop", "center"), ("stretch", "squash"), ("pad", "border")):
            flags = [
                "--resize",
                resize,
                "--augment",
                "none",
                "--epochs",
                25,
                "--batch-size",
                8,
                "--lr",
                0.005,
                "--out",
                resize,
            ]
            self.assertEqual(
                self.metrics(*SCRATCH, *flags)[-1]["test_loss"] < 0.1, resize != "crop"
            )
            self.assertEqual(self.config_of(resize)["pretrained_cfg"]["crop_mode"], mode)

    def test_image_train_shows_a_guess_at_20_to_1_and_weights_cure_it(self):
        self.add_class("common", 200, lambda _: 100)
        self.add_class("rare", 10, lambda _: 100)
        flags = [*SCRATCH, "--augment", "none", "--epochs", 4, "--lr", 0.01, "--batch-size", 168]
        output = self.succeed(*flags)
        self.assertIn(
            "accuracy 95.24%, balanced 50.00%; always guessing the largest class scores 95.24%",
            output,
        )
        self.assertIn("0.0%        0        2  rare", output)
        self.assertIn(
            "100.0%        2        2  rare", self.succeed(*flags, "--class-weights", "1,200")
        )
        # With nothing to learn, balanced classes leave the loss at ln 2.
        self.assertAlmostEqual(
            self.metrics(*flags, "--class-weights", "balanced")[-1]["train_loss"], 0.693, delta=0.02
        )

    def test_image_train_freezes_all_but_the_head_and_keeps_a_head_that_fits(self):
        for i, name in enumerate(("wasp", "bee", "ant")):
            self.add_class(f"train/{name}", 4, lambda _, i=i: 100 * i)
        self.add_class("val/wasp", 2, lambda _: 0)
        flags = ["--data", "data", "--model", MODELS / "timm_mean", "--epochs", 1]
        self.succeed(*flags, "--freeze", "--out", "frozen")
        self.succeed(*flags, "--out", "tuned")
        before = read_tensors(MODELS / "timm_mean" / "model.safetensors")
        frozen, tuned = (
            read_tensors(self.folder / run / "model.safetensors") for run in ("frozen", "tuned")
        )
        self.assertEqual(
            [name for name in before if frozen[name] != before[name]], ["head.bias", "head.weight"]
        )
        self.assertAlmostEqual(frozen["head.weight"][0], before["head.weight"][0], delta=0.01)
        self.assertNotEqual(tuned["blocks.0.mlp.fc1.weight"], before["blocks.0.mlp.fc1.weight"])

        self.succeed(
            "--data",
            "data",
            "--model",
            MODELS / "dinov2_backbone",
            "--image-size",
            "8x16",
            "--drop-path",
            0.1,
            "--out",
            "new",
        )
        self.assertEqual(self.config_of("new")["label_names"], ["ant", "bee", "wasp"])
        self.assertEqual(self.config_of("new")["model_args"]["img_size"], [8, 16])
        self.assertEqual(self.config_of("new")["model_args"]["drop_path_rate"], 0.1)

    def add_three_classes(self, count=10):
        for i, name in enumerate(("ant", "bee", "wasp")):
            self.add_class(name, count, lambda _, i=i: 100 * i)

    def test_image_train_fits_a_head_and_leaves_the_backbone_exact(self):
        self.add_three_classes()
        before = read_tensors(MODELS / "timm_mean" / "model.safetensors")
        for precision in ("fp32", "int8"):
            self.needs_precision(precision)
            flags = [*FREEZE, "--precision", precision, "--out", precision]
            (line,) = self.metrics(*flags)
            self.assertEqual(line["test_accuracy"], 1)
            self.assertEqual(self.files_in(precision), ["best", *OUTPUTS])
            self.assertIn(
                b"cross-validation on 24 training", self.content(f"{precision}/report.html")
            )
            after = read_tensors(self.folder / precision / "best" / "model.safetensors")
            changed = [name for name in before if after[name] != before[name]]
            self.assertEqual(changed, ["head.bias", "head.weight"])
            self.assertIn("already finished", self.succeed(*flags, "--resume"))
            self.check_refused("already holds a run", *flags)
        self.assertIn("weighted classes", self.succeed(*FREEZE, "--class-weights", "balanced"))
        self.assertIn("AdamW", self.succeed(*FREEZE, "--augment", "none"))

    def test_image_train_fits_the_same_head_beside_a_damaged_image(self):
        self.add_three_classes()
        self.succeed(*FREEZE, "--out", "clean")
        (self.folder / "data/bee/cut.png").write_bytes(self.content("data/bee/0.png")[:99])
        process = self.start(*FREEZE)
        _, errors = process.communicate()
        self.assertEqual(process.returncode, 0, errors)
        self.assertRegex(errors, r"\Aimage_train: skipped: .*cut.png.*\n\Z")
        self.assertEqual(self.files_in("runs"), ["1"])
        self.assertEqual(
            self.content("runs/1/model.safetensors"), self.content("clean/model.safetensors")
        )
        self.check_refused("cut.png", *FREEZE, "--no-verify")

    def test_image_train_resumes_with_the_recipe_that_it_started_with(self):
        self.add_three_classes(4)
        recipe = ["--epochs", 2, "--head-lr", 1e-4, "--class-weights", "1,2,3", "--drop-path", 0.1]
        self.succeed(*FREEZE, *recipe, "--augment", "none", "--hue", 0.1, "--out", "new")
        output = self.succeed(*FREEZE, "--out", "new", "--resume")
        self.assertRegex(output, r"(?s)2 epochs.*0.0001 for the head.*weighted.*augment hue 0.1\n")
        self.check_refused("epochs was 2", *FREEZE, "--out", "new", "--resume", "--epochs", 3)
        self.check_refused(
            "augmentation", *FREEZE, "--out", "new", "--resume", "--augment", "light"
        )

        # A checkpoint of 0.1.0 has no settings, and --freeze meant gradient steps.
        self.succeed(*FREEZE, "--epochs", 5, "--crop-scale", 0.5, "--flip", 0.5, "--out", "old")
        checkpoint = self.folder / "old/checkpoint.safetensors"
        checkpoint.write_bytes(checkpoint.read_bytes().replace(b"settings", b"whatever"))
        output = self.succeed(*FREEZE, "--out", "old", "--resume")
        self.assertIn("crops of 0.5 to 1, flip 0.5\nresuming after 5 epochs", output)

    def test_image_train_resumes_to_the_same_bytes(self):
        self.add_class("a", 20, lambda x: 10 * x)
        self.add_class("b", 20, lambda _: 99)
        flags = [*SCRATCH, "--epochs", 60, "--batch-size", 4, "--cutmix", 1]
        self.succeed(*flags, "--out", "whole")
        process = self.start(*flags, "--out", "parts")
        next(line for line in process.stdout if line.startswith("epoch"))
        process.send_signal(signal.SIGINT)
        process.communicate()
        self.assertEqual(process.returncode, 130)
        self.check_refused(
            "whose data was another", *flags, "--out", "parts", "--resume", "--jitter", 0.1
        )
        self.succeed(*flags, "--out", "parts", "--resume")
        for file in ("model.safetensors", "best/model.safetensors"):
            self.assertEqual(self.content(f"parts/{file}"), self.content(f"whole/{file}"))

    def test_image_train_has_a_recipe_for_cifar_and_only_scores_its_test_batch(self):
        (self.folder / "data").mkdir()
        batches = {f"data_batch_{i}": 10 for i in range(1, 6)} | {"test_batch": 70}
        for name, count in batches.items():
            records = (bytes([i % 10]) + self.random.randbytes(3072) for i in range(count))
            (self.folder / "data" / f"{name}.bin").write_bytes(b"".join(records))
        (self.folder / "tiny.json").write_text(
            json.dumps({"num_classes": 10, "transformer_config": TINY})
        )
        output = self.succeed(*SCRATCH, "--epochs", 1, "--val-share", 0.4, "--out", "run")
        for part in ("32 px, patch 4", "mixup 0.8", "30 for training, 20 for validation"):
            self.assertIn(part, output)
        scoring = ["--data", "data", "--model", "run/best", "--eval-only"]
        self.assertIn(" 7  truck", self.succeed(*scoring))
        self.assertIn(" 2  truck", self.succeed(*scoring, "--val-share", 0.4))
        self.check_refused("leaves nothing to score", *scoring, "--val-share", 0)

        output = self.succeed(*SCRATCH, "--epochs", 1, "--val-share", 0, "--out", "all")
        self.assertIn("50 for training\n", output)
        self.assertEqual(self.files_in("all"), OUTPUTS)

    def outputs_of(self, *flags, **options):
        """Of a run that succeeds with warnings."""
        process = self.start(*flags, **options)
        output, errors = process.communicate()
        self.assertEqual(process.returncode, 0, errors)
        return output, errors

    def test_image_train_lists_its_classes_and_asks_about_unclear_ones(self):
        for i in range(30):
            for source in ("flickr", "google"):
                self.add_class(f"{i:02}\x1b/{source}", 1 + i // 25, lambda _: 0)
        self.check_refused("both hold flickr, google", *SCRATCH)
        output = self.succeed(*SCRATCH, "--epochs", 1, "--folders-are-classes")
        self.assertIn(r"classes 30: 00\x1b (1 + 1), 01\x1b (1 + 1), ", output)
        self.assertIn(r"19\x1b (1 + 1), and 10 more with 1 to 3 for training", output)

    def test_image_train_reports_duplicates_and_does_not_validate_on_them(self):
        data = self.folder / "data"
        for name in "ab":
            self.add_class(f"train/{name}", 10, lambda _: 0)
        shutil.copytree(data / "train", data / "val")
        flags = [*SCRATCH, "--epochs", 1]
        self.check_refused("nothing is left to validate on", *flags)
        self.add_class("val/a", 3, lambda _: 0)
        output, errors = self.outputs_of(*flags)
        self.assertIn("20 for training, 3 for validation", output)
        self.assertIn("17 duplicates", output)
        self.assertIn("a/3.png is a duplicate of the training image a/3.png\n", errors)
        self.assertIn("7 more duplicates", errors)

        for name in "ab":
            shutil.move(data / "val" / name, data / "train" / name / "copies")
        (data / "val").rmdir()
        output, errors = self.start(*flags).communicate()
        self.assertIn("0 duplicates", output)
        self.assertIn("duplicates stay on one side", errors)
        output, errors = self.outputs_of(*flags, "--no-group-duplicates")
        dropped = errors.count("is a duplicate")
        self.assertGreater(dropped, 0)
        self.assertIn(f"32 for training, {8 - dropped} for validation", output)

    def test_image_train_reports_folders_that_it_cannot_read(self):
        def give_up_overriding_permissions():
            drop_from_bounding_set, override, read_and_search = 24, 1, 2
            for capability in (override, read_and_search) if os.getuid() == 0 else ():
                ctypes.CDLL(None).prctl(drop_from_bounding_set, capability, 0, 0, 0)

        def lock(path, mode):
            (self.folder / "data" / path).chmod(mode)
            self.addCleanup((self.folder / "data" / path).chmod, 0o755)

        for path in ("a", "a/locked", "a/listed/deep", "a/open", "b", "c"):
            self.add_class(path, 5, lambda _: 0)
        (self.folder / "data" / "unmounted").symlink_to("absent")
        lock("a/locked", 0)
        lock("a/listed", 0o444)
        flags = [*SCRATCH, "--epochs", 1]
        output, errors = self.outputs_of(*flags, preexec_fn=give_up_overriding_permissions)
        self.assertIn("3: a (8 + 2), b (4 + 1), c (4 + 1)", output)
        for cause in ('locked": Permission', 'deep": Permission', 'unmounted": No such file'):
            self.assertIn(cause, errors)
        lock("c", 0)
        self.check_refused(
            'data/c": Permission denied', *flags, preexec_fn=give_up_overriding_permissions
        )

    def write_model_that_answers(self, label, **changes):
        """A timm model of 1,000 classes, which are ImageNet's unless `changes` say otherwise."""
        config = json.loads((MODELS / "timm_mean" / "config.json").read_text())
        del config["label_names"]
        for part in (config, config["model_args"], config["pretrained_cfg"]):
            part["num_classes"] = 1000
        content = (MODELS / "timm_mean" / "model.safetensors").read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        header, values = {}, b""
        head = {
            "head.weight": ([1000, 8], bytes(32000)),
            "head.bias": ([1000], array("f", (i == label for i in range(1000))).tobytes()),
        }
        for name, entry in json.loads(content[8:start]).items():
            if name != "__metadata__":
                own = entry["shape"], content[start:][slice(*entry["data_offsets"])]
                shape, more = head.get(name, own)
                offsets = [len(values), len(values) + len(more)]
                header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
                values += more
        text = json.dumps(header).encode()
        model = self.folder / "model"
        model.mkdir(exist_ok=True)
        (model / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + values)
        (model / "config.json").write_text(json.dumps(config | changes))

    def test_image_train_scores_imagenet_folders_for_imagenet_models_alone(self):
        self.add_class("n02012849", 1, lambda _: 0)  # the bird
        self.add_class("n03126707", 3, lambda _: 0)  # the machine
        flags = ["--data", "data", "--model", "model", "--eval-only"]
        for label, accuracy in ((134, "25.00%"), (517, "75.00%")):
            self.write_model_that_answers(label)
            output = self.succeed(*flags)
            self.assertIn(f"accuracy {accuracy}", output)
            self.assertIn(" 3  crane\n", output)

        names = [f"class {i}" for i in range(1000)]
        self.write_model_that_answers(0, label_names=names)
        self.check_refused("not its 1,000 classes in the standard order", *flags)
        self.write_model_that_answers(0, label_names=["n03126707", "n02012849", *names[2:]])
        self.assertIn("accuracy 75.00%", self.succeed(*flags))

    def test_image_train_names_what_is_wrong(self):
        self.add_class("only", 3, lambda _: 0)
        self.check_refused("give --model to fine-tune, or --config", "--data", "data")
        self.check_refused('only the class "only"', *SCRATCH)
        self.check_refused(
            '"only" is not among the labels',
            "--data",
            "data",
            "--model",
            MODELS / "vit",
            "--eval-only",
        )
        self.check_refused("excludes", "--data", "data", "--model", MODELS / "vit", "--depth", 3)
        self.check_refused("share must be from 0 to below 1", *SCRATCH, "--val-share", 20)
        self.check_refused(
            "epochs must be", "--data", "absent", "--config", "tiny.json", "--epochs", 0
        )
        self.check_refused("cannot read the folder", "--data", "absent", "--config", "tiny.json")

    def test_image_train_tells_ants_from_bees_with_dinov2(self):
        self.needs_full_speed()
        self.needs_the_hub()
        flags = [
            "--model",
            "facebook/dinov2-small",
            "--freeze",
            "--metrics",
            "metrics",
        ]
        process = self.start("--data", self.public_data("ants_bees"), *flags)
        _, errors = process.communicate()
        self.assertEqual(process.returncode, 0, errors)
        self.assertGreater(json.loads(self.content("metrics"))["test_accuracy"], 0.93)


if __name__ == "__main__":
    unittest.main()
