"""Running `hf-specprefill serve` as a user does, on a free port of this machine."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def served(*arguments):
    """Yields the server's URL. Ctrl-C must then stop it without a traceback."""
    command = [sys.executable, "-m", "hf_specprefill", "serve", *map(str, arguments), "--port", "0"]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as stream:
        process = subprocess.Popen(command, stdout=stream, stderr=stream, start_new_session=True)
        try:
            while not (ready := re.search(r"at (http://127\.0\.0\.1:\d+/v1).*startup complete", log.read_text(), re.S)):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("no_proxy", "127.0.0.1")
                yield ready[1]
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(60) in (0, 130)
            assert not re.search("Traceback|leaked", log.read_text()), log.read_text()
        finally:
            process.kill()
            process.wait()
