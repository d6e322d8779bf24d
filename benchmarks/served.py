"""Running `serve` on a free port of this machine, for the benchmarks beside this file."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def served(*arguments):
    """Yields the URL of its OpenAI API, and its process."""
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "hf_specprefill", "serve", *arguments, "--port", "0"]
        with subprocess.Popen(command, stderr=log) as process:
            try:
                while not (ready := re.search(r"at (http://\S+)", Path(log.name).read_text())):
                    assert process.poll() is None, Path(log.name).read_text()
                    time.sleep(0.2)
                yield ready[1], process
            finally:
                process.terminate()
