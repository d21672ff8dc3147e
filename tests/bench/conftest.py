import importlib

import pytest

from metal_decode import hub
from metal_decode.bench import worker


@pytest.fixture
def no_workers(monkeypatch):
    def in_this_process(name, job, timeout_s):
        return importlib.import_module(job.module).measure(hub.open_checkpoint(job.path.decode()), job.workload)

    monkeypatch.setattr(worker, "run", in_this_process)
