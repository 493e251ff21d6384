"""mnist_train --download, against a server on the loopback address."""

import unittest
from http.server import BaseHTTPRequestHandler

from support import SAMPLE, TUTORIAL, ProgramTest


class Tests(ProgramTest):
    def serve(self, folder, share=1.0):
        """Serves `share` of each file's bytes, and returns the flags that download from there."""
        requests = self.requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append(self.path)
                file = folder / self.path.lstrip("/")
                if not file.exists():
                    return self.send_error(404)
                body = file.read_bytes()
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body[: int(share * len(body))])

        return [*TUTORIAL, "--epochs", 1, "--download-url", self.serve_with(Handler)]

    def test_download_fetches_each_file_once(self):
        flags = [*self.serve(self.public_data("mnist")), "--download", "--hold-out", 59_000]
        self.assertIn("1,000 for training", self.succeed(*flags))
        self.assertEqual(len(self.files_in("mnist")), 4)
        self.succeed(*flags)
        self.assertEqual(len(self.requests), 4)

    def test_nothing_is_fetched_unasked(self):
        flags = self.serve(SAMPLE)
        self.succeed(*flags)
        self.check_refused("there is no folder", *flags, "--data", "mnist")
        self.assertEqual(self.requests, [])

    def test_a_failed_download_leaves_no_file(self):
        for cause, folder, share in (
            ("is not MNIST's file: unpacked, its SHA-256 is", SAMPLE, 1),
            ("cannot download", SAMPLE, 0.5),
            ("404", self.folder, 1),
        ):
            with self.subTest(cause):
                self.check_refused(cause, *self.serve(folder, share), "--download")
                self.assertEqual(self.files_in("mnist"), [])

    def test_download_never_replaces_another_data_set(self):
        own = self.folder / "train-images-idx3-ubyte.gz"
        own.write_text("something else")
        self.check_refused("is not MNIST's file", *self.serve(SAMPLE), "--download", "--data", ".")
        self.assertEqual(own.read_text(), "something else")


if __name__ == "__main__":
    unittest.main()
