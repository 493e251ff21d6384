"""Our token ids beside transformers'. Needs it, and downloads the published tokenizers."""

import json
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

import transformers as hf
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from support import BUILD, FIXTURES, ProgramTest

sys.path.append(str(FIXTURES))
from make_tokenizer_fixtures import TEXTS, mixed_texts, without_capital_tags  # noqa: E402

OVERLONG = ["A photo of a cat. " * 5000, "猫の写真" * 5000, "".join(mixed_texts(1000, seed=3))]
ALL_TEXTS = TEXTS + mixed_texts(4000, seed=2) + OVERLONG


class Tests(ProgramTest):
    def check(self, folder, texts=ALL_TEXTS):
        theirs = hf.AutoTokenizer.from_pretrained(folder)
        given = b"".join(text.encode() + b"\xff" for text in texts)
        for most in (7, 64, 1000):
            command = [BUILD / "tests" / "tokenize_program", folder, str(most)]
            output = subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout
            pad, *ours = [list(map(int, line.split())) for line in output.splitlines()]
            self.assertEqual(pad, [theirs.pad_token_id])
            expected = theirs(texts, truncation=True, max_length=most).input_ids
            wrong = [text for text, a, b in zip(texts, ours, expected, strict=True) if a != b]
            self.assertFalse(sorted(wrong, key=len)[:8], f"{len(wrong)} differ at {most} tokens")

    def published(self, name):
        try:
            patterns = ["*token*", "*.model", "vocab.json", "merges.txt", "config.json"]
            return Path(snapshot_download(name, allow_patterns=patterns))
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            self.skipTest(f"cannot download {name}: {type(error).__name__}")

    def changed(self, folder, without=(), **settings):
        copy = self.folder / "changed"
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors", *without))
        config = copy / "tokenizer_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        return copy

    def test_small_vocabularies(self):
        for name in ("clip", "siglip", "gemma"):
            with self.subTest(name):
                self.check(FIXTURES / "tokenizers" / name)

    def test_clip_in_its_first_format(self):
        """Its special tokens are found after lower-casing, and some models pad with "!"."""
        start, end = (
            {"__type": "AddedToken", "content": content, "normalized": True}
            for content in ("<|startoftext|>", "<|endoftext|>")
        )
        tokens = {"bos_token": start, "eos_token": end, "unk_token": end, "pad_token": "!"}
        self.check(self.changed(FIXTURES / "tokenizers/clip", ["tokenizer.json"], **tokens))

    def test_clip(self):
        self.check(self.published("openai/clip-vit-base-patch32"))

    def test_siglip(self):
        self.check(self.published("google/siglip-base-patch16-224"))

    def test_siglip_2(self):
        self.check(self.published("google/siglip2-base-patch16-224"))

    def test_siglip_2_in_lower_case(self):
        folder = self.published("google/siglip2-base-patch16-224")
        lower = self.changed(folder, tokenizer_class="Siglip2Tokenizer")
        self.check(lower, without_capital_tags(ALL_TEXTS))


if __name__ == "__main__":
    unittest.main()
