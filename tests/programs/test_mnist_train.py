"""mnist_train and vit_from_scratch, from the outside."""

import json
import os
import pty
import re
import resource
import statistics
import unittest

from support import OUTPUTS, SAMPLE, TUTORIAL, ProgramTest


class Tests(ProgramTest):
    def test_a_run_introduces_itself_and_writes_a_new_folder(self):
        output = self.succeed(*TUTORIAL, "--threads", 2)
        for part in ("bundled sample", "cpu (", "2 threads", "2,986 parameters", "Adam 0.01"):
            self.assertIn(part, output)
        self.assertRegex(output, r"expect .*\d%")
        self.assertNotRegex(output, "[\r\x1b]")
        self.succeed(*TUTORIAL, "--threads", 2)
        self.succeed(*TUTORIAL, "--threads", 2, "--seed", 1)
        self.assertEqual(self.files_in("runs/1"), OUTPUTS)
        first, again, other = (self.content(f"runs/{run}/model.safetensors") for run in (1, 2, 3))
        self.assertEqual(first, again)
        self.assertNotEqual(first, other)

    def test_metrics_are_a_json_line_an_epoch(self):
        lines = self.metrics(*TUTORIAL, "--epochs", 3)
        self.assertEqual([line["epoch"] for line in lines], [1, 2, 3])
        self.assertLess(lines[2]["train_loss"], lines[0]["train_loss"])
        for key in ("train_accuracy", "test_accuracy"):
            self.assertTrue(0.2 < lines[2][key] < 1)
        self.assertGreater(lines[2]["seconds"], 0)

    def test_a_run_with_an_average_stops_early_and_has_then_finished(self):
        flags = [
            *TUTORIAL,
            "--epochs",
            99,
            "--lr",
            0.1,
            "--ema",
            0.9,
            "--patience",
            1,
            "--out",
            "run",
        ]
        output = self.succeed(*flags)
        self.assertRegex(output, r"(?s)EMA 0.9, patience 1.*stopped early after epoch")
        self.assertEqual(self.files_in("run"), OUTPUTS)
        model = self.content("run/model.safetensors")
        self.assertNotIn("\nepoch", self.succeed(*flags, "--resume"))
        self.assertEqual(self.content("run/model.safetensors"), model)

    def test_resuming_takes_what_the_flags_leave_unsaid_from_the_checkpoint(self):
        self.succeed(*TUTORIAL, "--epochs", 1, "--depth", 2, "--shift", 1, "--out", "run")
        output = self.succeed("--out", "run", "--resume")
        self.assertRegex(output, r"(?s)width 16, depth 2.*1 epoch, batch 64, Adam 0.01.*resuming")
        self.check_refused("lr was 0.01", "--out", "run", "--resume", "--lr", 0.1)

    def test_flags_override_the_config_which_overrides_the_preset(self):
        fields = {"embed_dim": 8, "depth": 2, "num_heads": 2, "mlp_ratio": 1, "patch_size": 16}
        config = {"num_classes": 10, "transformer_config": fields}
        (self.folder / "model.json").write_text(json.dumps(config))
        flags = [*TUTORIAL, "--config", "model.json", "--epochs", 1]
        self.check_refused("image_size 28 is not divisible by patch_size 16", *flags)
        output = self.succeed(*flags, "--image-size", 32, "--depth", 1)
        self.assertIn("32 px, patch 16, width 8, depth 1, heads 2, MLP 8", output)
        again = self.succeed(*TUTORIAL, "--config", "runs/1/config.json", "--epochs", 1)
        self.assertIn("32 px, patch 16, width 8, depth 1, heads 2, MLP 8", again)

    def test_a_terminal_gets_a_progress_bar(self):
        ours, theirs = pty.openpty()
        process = self.start("--batch-size", 1, "--epochs", 1000, stdout=theirs)
        os.close(theirs)
        shown = b""
        while b" left" not in shown:
            shown += os.read(ours, 4096)
        process.kill()
        process.communicate()
        os.close(ours)
        self.assertRegex(shown.decode(), r"\[[#.]+\] loss [\d.]+  train [\d.]+%  [\d,]+ images/s")

    def test_bad_input_is_one_line_with_its_cause(self):
        self.succeed(*TUTORIAL, "--epochs", 1, "--out", "run")
        (self.folder / "five.json").write_text('{"num_classes": 5, "architecture": "ViT-Tiny"}')
        for cause, flags in {
            "--resume requires --out": ["--resume"],
            "--epochs": ["--epochs", "many"],
            "--seed": ["--seed", -1],
            "--bogus": ["--bogus"],
            "embed_dim 16 is not divisible by num_heads 3": ["--heads", 3],
            "batch_size must be between 1": ["--batch-size", 0],
            "image size 21 is smaller": ["--image-size", 21],
            'there is no folder "nowhere"': ["--data", "nowhere"],
            "cuda": ["--device", "cuda"],
            "int8": ["--precision", "int8"],
            "out of range for a model of 5 classes": ["--config", "five.json", "--depth", 1],
            "other than this run's metrics": ["--metrics", "run/model.safetensors"],
            "already holds a run": ["--epochs", 1, "--out", "run"],
            "epochs was 1 and is now 2": ["--epochs", 2, "--out", "run", "--resume"],
            "embed_dim was 16": ["--epochs", 1, "--embed-dim", 8, "--out", "run", "--resume"],
            "is not finite": ["--lr", 1e30, "--out", "diverged"],
        }.items():
            with self.subTest(cause):
                self.check_refused(cause, *TUTORIAL, *flags)
        self.assertFalse((self.folder / "runs").exists())

    def test_the_tutorial_learns_all_of_mnist_in_little_memory(self):
        self.needs_full_speed()
        flags = [*TUTORIAL, "--data", self.public_data("mnist")]
        runs = [self.metrics(*flags, "--seed", seed) for seed in range(10)]
        self.assertGreater(statistics.median(run[-1]["test_accuracy"] for run in runs), 0.8)
        self.assertLess(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, 150_000)  # kB

    def test_with_no_arguments_it_reaches_96_percent(self):
        self.needs_full_speed()
        self.assertGreaterEqual(self.metrics()[-1]["test_accuracy"], 0.96)

    def test_vit_from_scratch_checks_its_attention_and_learns(self):
        output = self.succeed(SAMPLE, 2, program="vit_from_scratch")
        self.assertIn("gradients agree", output)
        self.assertIn("output and gradients match vit::MultiHeadAttention", output)
        self.assertGreater(float(re.findall(r"accuracy ([\d.]+)%", output)[-1]), 50)

    def test_vit_from_scratch_reaches_90_percent(self):
        self.needs_full_speed()
        output = self.succeed(program="vit_from_scratch")
        self.assertGreaterEqual(float(re.findall(r"accuracy ([\d.]+)%", output)[-1]), 90)


if __name__ == "__main__":
    unittest.main()
