"""Input beyond the stated limits is refused in words, within a cap on memory and on processor time."""

import os
import struct
import subprocess
import zlib

import pytest

from tests.support.command import ORCH
from tests.support.synthetic import file_of, make_image

START = "models: {m: {encoder: transformers, name: ./absent}}\ndatasets: {d: {format: table, path: labels.csv}}\n"
NUMBERS = [n / 1000 for n in range(1, 1000)]
RANGE = "{tune: {low: 0.1, high: 1, samples: 1000}}"


def table(attrs):
    return "image,attr,obj\n" + "".join(f"{n}.png,a{n % attrs},o{n}\n" for n in range(30_000))


def huge_png():
    png = file_of(make_image(0))
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


CASES = {
    "cells": (
        f"experiments: {{e: {{whitening: paper, shrinkage: {NUMBERS}, strength: {NUMBERS}}}}}",
        {},
        "over 50,000 cells",
    ),
    "trials": (
        f"experiments: {{e: {{whitening: paper, shrinkage: {RANGE}, strength: {RANGE}}}}}",
        {},
        "over 50,000 cells",
    ),
    "ranges": (f"experiments: {{e: {{strength: [&r {RANGE}{', *r' * 20_000}]}}}}", {}, "over 50,000 values"),
    "bytes": ("#" * (1 << 20), {}, "524,288 bytes"),
    "nesting": ("name: " + "[" * 5000 + "]" * 5000, {}, "nested 30 deep"),
    "aliases": (
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
        {},
        "200,000",
    ),
    "long aliases": (f"a: [&a {'x' * 200_000}{', *a' * 50_000}]", {}, "200,000"),
    "pairs": ("", {"labels.csv": table(30_000).encode()}, "5,000,000 pairs"),
    "concepts": ("", {"labels.csv": table(2).encode()}, "20,000 concepts"),
    "pixels": (
        "",
        {
            "labels.csv": b"image,attr,obj,split\n0.png,a,o,train\n1.png,a,o,test",
            "0.png": huge_png(),
            "1.png": huge_png(),
        },
        "150,000,000 pixels",
    ),
}


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case == "cells")) for case in CASES])
def test_a_refusal(tmp_path, case):
    sweep, files, message = CASES[case]
    for name, content in (files | {"sweep.yaml": (START + sweep).encode()}).items():
        (tmp_path / name).write_bytes(content)
    command = ["bash", "-c", 'ulimit -d 1500000 -t 30; exec "$0" sweep sweep.yaml', ORCH]
    few_threads = os.environ | {"OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}  # each one's stack counts
    done = subprocess.run(command, cwd=tmp_path, env=few_threads, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr, done.stderr[-500:]
