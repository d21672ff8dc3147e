"""Everything that the latest release offered is still there. The JSON file here was made by running that release."""

import json
from pathlib import Path

import pytest

from tests.models import write_gguf
from tests.released import surface

(RELEASE,) = (json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json"))
ANNOUNCED = set()  # Breaks since that release. Each needs its upgrade step in CHANGELOG.md.


def breaks(old, new, path=""):
    """Additions are no break, unless they must be given."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from breaks(old[key], new[key], f"{path}/{key}") if key in new else [f"{path}/{key} is gone"]
        added = {key: new[key] for key in new.keys() - old.keys() if isinstance(new[key], dict)}
        yield from (f"{path}/{key} is required" for key, value in added.items() if value.get("required") is True)
    elif isinstance(old, list) and isinstance(new, list):
        yield from (f"{path} lost {item}" for item in old if item not in new)
    elif old != new:
        yield f"{path} was {old!r} and is {new!r}"


@pytest.mark.slow(except_ids="commands|python|environment|http")
@pytest.mark.parametrize("part", surface.PARTS)
def test_the_released_surface_is_kept(part, tmp_path, monkeypatch):
    monkeypatch.setattr("metal_decode.profiler.profile._SECONDS", 0)
    found = breaks(RELEASE[part], surface.PARTS[part](write_gguf(tmp_path / "tiny.gguf")))
    assert set(found) - ANNOUNCED == set()


@pytest.mark.parametrize(
    ("new", "count"),
    [
        ({"-n": {"default": "32", "choices": ["a", "b"]}, "--new": {"required": False}}, 0),
        ({}, 1),
        ({"-n": {"default": "16", "choices": []}}, 2),
        ({"-n": {"default": "32", "choices": ["a"]}, "--new": {"required": True}}, 1),
    ],
)
def test_a_removal_a_change_or_a_new_demand_is_a_break(new, count):
    assert len(list(breaks({"-n": {"default": "32", "choices": ["a"]}}, new))) == count
