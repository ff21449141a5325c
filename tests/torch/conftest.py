import pytest
import torch

import aps.torch
from tests.support.models import Net, assert_same, sgd


@pytest.fixture
async def job(serve, monkeypatch):
    job = await serve(2)
    monkeypatch.setenv("APS_ADDRESS", job.address)
    return job


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "cuda" and not torch.backends.cuda.is_built():
        pytest.skip("this build of torch has no CUDA")
    with torch.backends.cudnn.flags(enabled=False):  # it is neither exact nor repeatable
        yield request.param


@pytest.fixture
def compare(job, place):
    """Run `loop(model, optimizer)` without aps and with it, and then load the job's weights."""

    def run(loop, make_optimizer=sgd, make_model=Net, tolerance=1e-5, **options):
        reference, model, loaded = (make_model(seed).to(place) for seed in (0, 0, 1))
        loop(reference, make_optimizer(reference))
        with aps.torch.attach(model, optimizer := make_optimizer(model), **options):
            loop(model, optimizer)
        assert_same(model, reference, tolerance)
        aps.torch.load(loaded)
        assert_same(loaded, model, 0)
        return model, optimizer

    return run
