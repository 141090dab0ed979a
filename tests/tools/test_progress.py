"""The progress bar: on a terminal only, and never on standard output."""

import json
import os
import re
import struct
import subprocess
import sys

import pytest

pty = pytest.importorskip("pty")


def test_a_long_check_shows_a_figure_that_moves():
    size = 2**40  # Sparse, and more than any machine reads before the test has seen enough.
    header = json.dumps({"w": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}}).encode()
    with open("model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "nanguard", "check", "model.safetensors", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        try:
            shown = b""
            while len(set(re.findall(rb"([\d.]+[kMG])/1.10T", shown))) < 2:
                shown += os.read(ours, 4096)
        finally:
            process.kill()
            os.close(ours)
        assert process.stdout.read() == b""
