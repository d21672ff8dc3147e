"""Parts of a model, in one process: how it is cut, and that the parts make the whole."""

from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from metal_decode import SetupError, hub
from metal_decode.distributed import handshake, partition, stage
from metal_decode.engine import memory
from metal_decode.formats import tensor_map
from metal_decode.model import Model
from metal_decode.model.forward import lm_head
from tests import families
from tests.models import TINY, write_gguf
from tests.sets import FACTORIES, TOLERANCES
from tests.support import refusal, relative_error

NAMES = ["deep gemma4" if name == "gemma4" else name for name in families.MAIN]


def parts_of(checkpoint, count):
    return [partition.part_of(checkpoint, *each) for each in enumerate(partition.split(checkpoint, [1] * count))]


def through(models, passes):
    whole, stages = models[0], [stage.first_stage, *[stage.later_stage] * len(models)]
    if len(models) > 1:
        models = [Model(model.kernels, model.weights, run) for model, run in zip(models, stages, strict=False)]
    sequences, found = [model.sequence(growth=32) for model in models], []
    for tokens in passes:
        inputs = []
        for model, sequence in zip(models, sequences, strict=True):
            inputs = [mx.array(np.array(model((sequence, tokens), all_logits=True, inputs=inputs)))]
        found.append(np.array(lm_head(whole.kernels, whole.weights, *inputs) if len(models) > 1 else inputs[0]))
    return np.concatenate(found)


@pytest.mark.parametrize("name", NAMES)
def test_on_cpu_the_stages_of_every_family_give_the_bits_of_the_whole(native, tmp_path, name):
    checkpoint, passes = (
        hub.open_checkpoint(families.write(name, tmp_path / "m.gguf", "Q8_0")),
        [range(270, 290), [5], [6, 7]],
    )
    whole, *parts = (Model.load(each, FACTORIES["cpu"]()) for each in (checkpoint, *parts_of(checkpoint, 2)))
    assert np.array_equal(through(parts, passes), through([whole], passes))


def test_the_stages_make_the_whole_on_every_kernel_set(tiny, kernel_set):
    checkpoint = hub.open_checkpoint(tiny)
    expected = through([Model.load(checkpoint, FACTORIES["reference"]())], [[1], [270]])
    got = through([Model.load(part, FACTORIES[kernel_set]()) for part in parts_of(checkpoint, 2)], [[1], [270]])
    assert relative_error(got, expected) < TOLERANCES[kernel_set]


@pytest.mark.parametrize("name", NAMES)
def test_each_matrix_is_on_one_rank(tmp_path, name):
    checkpoint = hub.open_checkpoint(families.write(name, tmp_path / "m.gguf"))
    held = [group for part in parts_of(checkpoint, 2) for group in tensor_map.matrices(part.tensor_map)]
    assert (len(held), set(held)) == (
        len(tensor_map.matrices(checkpoint.tensor_map)),
        set(tensor_map.matrices(checkpoint.tensor_map)),
    )


@pytest.mark.parametrize(
    ("memories", "counts"),
    [
        ([16, 16], [15, 17]),
        ([8, 24], [7, 25]),
        ([16, 32, 16], [7, 17, 8]),
        ([1, 1000], [1, 31]),
        ([1000, 1, 1], [30, 1, 1]),
    ],
)
def test_layers_are_shared_in_proportion_to_memory(openchat_header, memories, counts):
    """A layer is 3% of the file, and the table and the output, which rank 0 has too, are 4.4%."""
    assert list(map(len, partition.split(hub.open_checkpoint(openchat_header), memories))) == counts


def test_more_ranks_than_layers_are_refused(tmp_path):
    with pytest.raises(SetupError, match="at most 3 ranks, not 4"):
        partition.split(hub.open_checkpoint(write_gguf(tmp_path / "m.gguf", replace(TINY, layers=3))), [1] * 4)


def test_layers_that_share_a_cache_stay_together(tmp_path):
    checkpoint = hub.open_checkpoint(families.write("deep gemma4", tmp_path / "m.gguf"))
    assert partition.split(checkpoint, [1000, 1]) == [range(2), range(2, 6)]


def test_a_model_too_large_for_one_machine_is_pointed_here(tiny, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda kernels: 1000)
    assert "mlx.launch and --distributed" in refusal("generate", tiny, "a")


def test_the_handshake_tells_apart_ranks_whose_forward_pass_differs(tiny, monkeypatch):
    checkpoint, read_bytes = hub.open_checkpoint(tiny), Path.read_bytes
    ours = handshake.handshake_of(checkpoint, {}, "reference")
    monkeypatch.setattr(Path, "read_bytes", lambda path: b"edited" if path.name == "forward.py" else read_bytes(path))
    with pytest.raises(SetupError, match="rank 1 runs version"):
        handshake.require_agreement([ours, handshake.handshake_of(checkpoint, {}, "reference")])
