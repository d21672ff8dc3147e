"""What happens to a process whose model is overwritten, or that forks."""

import shutil

import pytest

from tests.support import python

OVERWRITE = """
import os, sys, threading, metal_decode
from metal_decode.formats.mmap import MappedFile
path, kernels, how = sys.argv[1:]
generation = metal_decode.load(path, kernels=kernels).generate("a", max_tokens=40)
next(generation)
data = open(path, "rb").read()
if how == "replaced":
    open(path + "2", "wb").write(data[::-1])
    os.replace(path + "2", path)
else:
    open(path, "wb").write(data[:9000] if how == "cut" else data[:20000] + data[:-20000])
try:
    generation.read()
    print(generation.tokens)
except metal_decode.ModelError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["cpu", "reference", "mlx"])
def test_a_model_overwritten_in_use_gives_its_own_tokens_or_one_line(request, mixed, tmp_path, kernels):
    if kernels == "cpu":
        request.getfixturevalue("native")
    runs = [python(OVERWRITE, shutil.copy(mixed, tmp_path), kernels, how) for how in ("replaced", "cut", "rewritten")]
    assert [run.returncode for run in runs] == [0, 0, 0], runs
    assert runs[0].stdout.startswith("[")
    assert all(run.stdout == runs[0].stdout or "changed while it was in use" in run.stdout for run in runs[1:])


FORK = """
import os, signal, sys, metal_decode
llm = metal_decode.load(sys.argv[1])
started = llm.generate("a", max_tokens=9)
next(started)
if os.fork() == 0:
    signal.alarm(60)
    for use in (started.read, lambda: llm.logits("a"), lambda: metal_decode.load(sys.argv[1])):
        try:
            use()
        except metal_decode.SetupError as error:
            print(error, flush=True)
    del llm, started
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]), len(started.read()) > 0)
"""


def test_a_forked_child_is_told_to_spawn_and_can_exit(tiny):
    *child, parent = python(FORK, tiny).stdout.splitlines()
    assert (["spawn" in line for line in child], parent) == ([True] * 3, "7 True")
