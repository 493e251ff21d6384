"""LoRA and patch dropout in image_train, and PEFT's adapters in classify."""

import json
import shutil
import unittest

from mock_hub import HubTest
from support import FIXTURES, MODELS, read_tensors, write_png

ADAPTER = FIXTURES / "adapters" / "new_head"
TRAINING = ["--data", "data", "--model", MODELS / "vit", "--batch-size", 4, "--epochs", 2]


def adapter_files(**settings):
    files = {file.name: file.read_bytes() for file in ADAPTER.iterdir()}
    config = json.loads(files["adapter_config.json"]) | settings
    return files | {"adapter_config.json": json.dumps(config).encode()}


class Tests(HubTest):
    def write_adapter(self, **settings):
        self.write(self.folder / "adapter", adapter_files(**settings))

    def test_adapter_finds_its_base_as_a_folder_or_on_the_hub(self):
        self.write_adapter(base_model_name_or_path="./models/vit")
        self.refused("the base model of the adapter .*models/vit", "adapter")
        shutil.copytree(MODELS / "vit", self.folder / "models" / "vit")
        expected = self.classify("adapter")
        self.assertIn("oak", expected)

        self.write_adapter(base_model_name_or_path="acme/vit")
        self.assertEqual(self.classify("adapter"), expected)

        files = adapter_files(base_model_name_or_path="acme/vit", revision=self.commit)
        commit = self.hub.push(files, "lora")
        self.assertEqual(self.classify("acme/adapter@lora"), expected)
        self.assertEqual(self.classify(f"acme/adapter@{commit}", HF_HUB_OFFLINE="1"), expected)

        del files["config.json"]  # as PEFT leaves it, with no labels
        commit = self.hub.push(files, "lora")
        for name in ("acme/adapter@lora", f"acme/pinned@{commit}"):
            self.assertEqual(self.classify(name).splitlines()[-1], expected.splitlines()[-1])

    def test_adapter_that_is_not_supported_is_refused_before_its_weights(self):
        self.hub.push(adapter_files(use_dora=True))
        self.refused("use_dora")
        self.assertNotIn("adapter_model.safetensors", self.hub.downloads())

    def test_image_train_with_lora_and_patch_dropout_saves_ordinary_models(self):
        for i in range(20):
            write_png(self.folder / f"data/{i % 2}/{i}.png", [[i % 2 * 200, 9 * i, 50] * 8] * 8)
        tools = ["--lora", 2, "--patch-dropout", 0.5, "--out", "run"]
        self.succeed(*TRAINING, *tools, program="image_train")
        self.succeed(*TRAINING, "--freeze", "--out", "frozen", program="image_train")
        base = read_tensors(self.folder / "frozen/model.safetensors")
        projections = ("qkv.weight", "attn.proj.weight", "fc1.weight", "fc2.weight")
        for folder in ("run", "run/best"):
            saved = read_tensors(self.folder / folder / "model.safetensors")
            self.assertEqual(saved.keys(), base.keys())
            for name in saved:
                trained = name.endswith(projections) or name.startswith("head.")
                self.assertEqual(saved[name] != base[name], trained, name)

        self.program = "image_train"
        self.check_refused(
            "patch_dropout was 0.5", *TRAINING, "--lora", 2, "--out", "run", "--resume"
        )
        self.check_refused("rank must be between 1 and 8", *TRAINING, "--lora", 9)
        self.check_refused("excludes", *TRAINING, "--lora", 2, "--freeze")


if __name__ == "__main__":
    unittest.main()
