from dataclasses import replace

import pytest

from metal_decode.runtime.speculative.cost_model import PassCosts
from tests.models import BLOCKY, TINY, write_endless


@pytest.fixture
def no_clock(monkeypatch):
    """Drafts follow the expected costs, and not this machine's moment."""
    monkeypatch.setattr(PassCosts, "observe", lambda *given: None)


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_endless(tmp_path_factory.mktemp("speculation") / "target.gguf", BLOCKY, "Q8_0")


@pytest.fixture(scope="session")
def junior(tmp_path_factory):
    """With the target's vocabulary, and a tenth of its bytes."""
    return write_endless(tmp_path_factory.mktemp("speculation") / "junior.gguf", replace(TINY, layers=1), "Q8_0")
