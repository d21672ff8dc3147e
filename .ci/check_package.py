"""Builds a wheel from the sdist, and runs it outside the checkout against this environment's dependencies."""

import json
import os
import site
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

with tempfile.TemporaryDirectory() as scratch:
    subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", scratch, ROOT], check=True)
    (wheel,) = Path(scratch).glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        kernels = {str(path.relative_to(ROOT)) for path in ROOT.glob("metal_decode/kernels/metal/*.metal")}
        assert kernels and kernels <= set(archive.namelist()), "the wheel lacks the .metal sources"
        archive.extractall(Path(scratch, "site"))
    # -S keeps the editable install's import hook out.
    search_path = os.pathsep.join([f"{scratch}/site", *site.getsitepackages()])
    command = [sys.executable, "-S", "-m", "metal_decode", "bench", "smollm2", "-n", "4", "-r", "2", "--json"]
    output = subprocess.check_output(command, cwd=scratch, env=os.environ | {"PYTHONPATH": search_path})
    assert {arm["kernels"] for arm in json.loads(output)["arms"]} == {"cpu"}, "the wheel runs on the slow path"
    print(f"{wheel.name} runs on the cpu kernels")
