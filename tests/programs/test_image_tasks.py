"""image_train with labels in a CSV file, as a user runs it."""

import json
import os
import random
import re
import unittest

from support import MODELS, ProgramTest, write_png

TINY = {"patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2, "dropout": 0}
DATA = ["--data", "data/labels.csv"]
SCRATCH = [*DATA, "--config", "tiny.json", "--epochs", 100, "--batch-size", 8, "--lr", 0.002]


class Tests(ProgramTest):
    program = "image_train"

    def setUp(self):
        super().setUp()
        if os.environ.get("VIT_WITHOUT_CSV"):
            self.skipTest("vit was built without libcsv")
        (self.folder / "tiny.json").write_text(
            json.dumps({"num_classes": 2, "image_size": 8, "transformer_config": TINY})
        )
        draw = random.Random(0).randrange
        self.colours = [(draw(256), draw(256)) for _ in range(60)]
        for i, (red, green) in enumerate(self.colours):
            # Only the left edge, which a crop would cut off, has the colour.
            write_png(self.folder / f"data/{i}.png", [[red, green, 0] * 6 + [9, 9, 9] * 18] * 8)

    def label(self, header, cells):
        rows = [f"{i}.png,{cells(*colour)}" for i, colour in enumerate(self.colours)]
        (self.folder / "data/labels.csv").write_text("\n".join([f"file,{header}", *rows]))

    def answer(self, model):
        flags = ["--model", model, "--json", "data/0.png"]
        return json.loads(self.succeed(*flags, program="classify"))

    def test_image_train_regression_gives_the_users_units_and_keeps_its_head(self):
        self.label("grams,share", lambda red, green: f"{9000.5 + red},{green / 1e5}")
        output = self.succeed(*SCRATCH, "--out", "run")
        for line in ("resize  stretch", "augment none", "source  data/labels.csv"):
            self.assertIn(line, output)
        grams, share = self.answer("run")["values"]
        self.assertAlmostEqual(grams, 9000 + self.colours[0][0], delta=30)
        self.assertAlmostEqual(share, self.colours[0][1] / 1e5, delta=30e-5)
        self.assertRegex(self.content("run/report.html"), rb"Worst mistakes(?s:.*)<small>\d+\.png<")
        scores = self.succeed(*DATA, "--model", "run", "--eval-only", "--val-share", 0.2)
        trained, scored = (re.search(r"R2 (\S+) on average", text) for text in (output, scores))
        self.assertAlmostEqual(float(scored[1]), float(trained[1]), delta=2e-4)
        self.assertIn("guessing the training mean", scores)

        self.label("grams,share", lambda red, green: f"{9001.5 + red},{green / 1e5}")
        self.check_refused("cannot resume", *SCRATCH, "--out", "run", "--resume")

        idle = [*DATA, "--model", "run", "--epochs", 1, "--lr", 1e-9, "--head-lr", 1e-9]
        self.label("share,grams", lambda red, green: f"{green / 1e5},{red + 0.5}")
        self.assertIn("start   run\n", self.succeed(*idle, "--out", "same"))
        self.assertAlmostEqual(self.answer("same")["values"][0], grams, delta=0.1)
        self.label("share,grams", lambda red, green: f"{int(red > 99)},{int(green > 99)}")
        self.succeed(*idle, "--out", "tags")
        self.assertAlmostEqual(self.answer("tags")["top"][0]["probability"], 0.5, delta=1e-3)
        self.label("metres", lambda red, _: red)
        self.check_refused("gives grams, share, but", *DATA, "--model", "run", "--eval-only")
        self.check_refused("--task", *SCRATCH)

    def test_a_frozen_backbone_and_adapters_give_the_users_units_too(self):
        self.label("grams", lambda red, _: 9000.5 + red)
        tuning = [*DATA, "--model", MODELS / "timm_eva02"]
        steps = ["--lora", 2, "--ema", 0.5, "--epochs", 30, "--lr", 0.01, "--head-lr", 0.03]
        for name, flags in (("frozen", ["--freeze"]), ("adapted", steps)):
            output = self.succeed(*tuning, *flags, "--out", name)
            trained = float(re.search(r"last    R2 (\S+)", output)[1])
            self.assertGreater(trained, 0.5)
            scores = self.succeed(*DATA, "--model", name, "--eval-only", "--val-share", 0.2)
            self.assertAlmostEqual(float(re.search(r"R2 (\S+)", scores)[1]), trained, delta=1e-3)
            self.assertAlmostEqual(self.answer(f"{name}/best")["values"][0], 9128, delta=200)

    def test_image_train_learns_tags_and_scores_them_again(self):
        self.label("tags", lambda red, green: "red;" * (red > 128) + "green" * (green > 128))
        output = self.succeed(*SCRATCH, "--out", "run")
        self.assertIn("augment flip 0.5\n", output)
        self.assertRegex(output, r"last    mAP (9\d|100)\.")
        config = json.loads(self.content("run/best/config.json"))
        self.assertEqual(config["problem_type"], "multi_label_classification")
        scoring = [*DATA, "--model", "run", "--eval-only"]
        scores = self.succeed(*scoring, "--val-share", 0.2)
        self.assertIn(scores[scores.index("mAP") :], output)
        self.check_refused("is a model for multi-label", *scoring, "--task", "regression")
        self.check_refused("for classification", *SCRATCH, "--class-weights", "balanced")
        self.check_refused(
            "needs a CSV file", "--data", "data", "--model", "run", "--task", "regression"
        )


if __name__ == "__main__":
    unittest.main()
