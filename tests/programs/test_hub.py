"""Models by their hub names, against a hub on the loopback address."""

import hashlib
import os
import signal
import threading
import unittest
from http.server import BaseHTTPRequestHandler

from support import MODELS, PICTURE, ProgramTest

COMMIT = "c0ffee" * 6 + "abcd"


class Tests(ProgramTest):
    program = "classify"

    def setUp(self):
        """As on the real hub, weights come from another server, by a redirect."""
        super().setUp()
        test = self
        self.requests = []
        self.send_weights = lambda stream, body: stream.write(body)

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                test.requests.append((self.path, self.headers["Authorization"]))
                _, owner, model, _, _, name = self.path.split("/")
                file = MODELS / model / name
                if not file.exists() or (owner, name) == ("mirror", "preprocessor_config.json"):
                    return self.send_error(404)
                body = file.read_bytes()
                if name == "preprocessor_config.json" and owner == "proxy":
                    body = b"<html>Please log in</html>"
                redirects = name.endswith(".safetensors") and owner != "store"
                self.send_response(302 if redirects else 200)
                self.send_header("Content-Length", "0" if redirects else str(len(body)))
                if owner == "store":
                    self.end_headers()
                    return test.send_weights(self.wfile, body)
                self.send_header("X-Repo-Commit", COMMIT)
                if redirects:
                    self.send_header("X-Linked-Etag", f'"{hashlib.sha256(body).hexdigest()}"')
                    self.send_header("Location", f"{store}/store/{model}/resolve/main/{name}")
                self.end_headers()
                self.wfile.write(b"" if redirects else body)

        store = self.serve_with(Handler)
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("HF_")
        }
        self.environment |= {
            "HF_ENDPOINT": self.serve_with(Handler),
            "HF_HOME": str(self.folder),
            "HF_TOKEN": "secret\r",
            "no_proxy": "127.0.0.1",
        }

    def classify(self, model):
        return self.succeed("--model", model, "--embed", PICTURE, env=self.environment)

    def refused(self, cause, model="acme/vit"):
        self.check_refused(cause, "--model", model, PICTURE, env=self.environment)

    def weights_in_the_cache(self):
        return list(self.folder.rglob("model.safetensors*"))

    def test_hub_model_is_downloaded_once_and_the_token_stays_with_the_hub(self):
        for model in ("vit", "vit_backbone", "timm_mean"):
            expected = self.classify(MODELS / model)
            self.assertEqual(self.classify(f"acme/{model}"), expected)
            for path, token in self.requests:
                self.assertEqual(token, None if path.startswith("/store") else "Bearer secret")
            self.requests.clear()
            self.assertEqual(self.classify(f"acme/{model}"), expected)
            self.assertEqual(self.requests, [])
            self.assertEqual(self.content(f"hub/models--acme--{model}/refs/main"), COMMIT.encode())
            self.assertIn(
                "config.json", self.files_in(f"hub/models--acme--{model}/snapshots/{COMMIT}")
            )

    def test_hub_download_that_fails_leaves_no_half_file(self):
        self.send_weights = lambda stream, body: stream.write(body[:999])
        self.refused("cannot download")
        self.send_weights = lambda stream, body: stream.write(body[:-1] + b"?")
        self.refused("arrived damaged")
        self.assertEqual(self.weights_in_the_cache(), [])
        self.refused("the hub gives no such model", "acme/absent")
        self.environment["HF_HUB_OFFLINE"] = "1"
        self.refused("HF_HUB_OFFLINE is set")

    def test_hub_settings_that_are_bogus_or_missing_are_not_used(self):
        self.refused("arrived damaged", "proxy/vit")
        self.refused("does not say that the model has no such file", "mirror/vit")
        self.assertEqual(list(self.folder.rglob("preprocessor_config.json*")), [])

    def test_hub_download_that_is_stopped_can_be_done_again(self):
        for stop in (signal.SIGINT, signal.SIGKILL):
            begun, ended = threading.Event(), threading.Event()
            self.send_weights = lambda stream, body, begun=begun, ended=ended: (
                stream.write(body[:999]),
                begun.set(),
                ended.wait(60),
            )
            process = self.start("--model", "acme/vit", PICTURE, env=self.environment)
            self.assertTrue(begun.wait(60))
            process.send_signal(stop)
            process.communicate()
            ended.set()
            if stop == signal.SIGINT:
                self.assertEqual(self.weights_in_the_cache(), [])
        self.send_weights = lambda stream, body: stream.write(body)
        self.classify("acme/vit")
        self.assertEqual([file.name for file in self.weights_in_the_cache()], ["model.safetensors"])


if __name__ == "__main__":
    unittest.main()
