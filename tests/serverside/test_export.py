import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

import aps
import aps.torch
from aps.serverside.checkpoint import export as exporting
from aps.serverside.checkpoint.export import export
from tests.support.models import Net, sgd, train


@pytest.fixture
async def saved(serve, tmp_path):
    """`saved(model, train)` leaves a checkpoint of the model in `tmp_path`."""
    job = await serve(3, checkpoint_dir=tmp_path)

    def save(model, loop=lambda model, optimizer: None):
        with aps.torch.attach(model, optimizer := sgd(model), address=job.address) as ps:
            loop(model, optimizer)
            ps.checkpoint()

    return save


@pytest.mark.parametrize(
    ("patterns", "trained", "names"),
    [
        (["first.*", "mask"], False, {"first.weight", "first.bias", "mask"}),
        (["second.weight"], False, {"second.weight"}),
        (["*.bias"], True, {"norm.bias", "first.bias", "second.bias", "branch.bias"}),
    ],
)
def test_some_tensors_under_their_own_names(saved, tmp_path, patterns, trained, names):
    saved(model := Net(), lambda *both: train(*both, [0]))
    export(tmp_path, tmp_path / "out", None, patterns, trained=trained)
    expected = {name: model.state_dict()[name] for name in names}
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "out"), expected, rtol=0, atol=0
    )


def test_a_pattern_that_matches_nothing_is_refused(saved, tmp_path):
    saved(Net())
    with pytest.raises(aps.UsageError, match=r"'first' matches no tensor.*'scale'"):
        export(tmp_path, tmp_path / "out", None, ["first"])
    assert not (tmp_path / "out").exists()


def test_every_dtype_comes_back(saved, tmp_path):
    model = nn.ParameterList(
        torch.randn(3).to(t) for t in (torch.bfloat16, torch.cfloat, torch.half)
    )
    for number, dtype in enumerate([torch.bool, torch.float8_e4m3fn, torch.int64, torch.cfloat]):
        model.register_buffer(f"buffer{number}", torch.arange(3).to(dtype))
    saved(model)
    export(tmp_path, tmp_path / "out", None)
    found = safetensors.torch.load_file(tmp_path / "out")
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=0)


async def test_it_streams_dense_tables_and_rows(serve, tmp_path, monkeypatch):
    kv = await (await serve(3, checkpoint_dir=tmp_path)).store()
    await kv.init("dense", dense := np.arange(2_000_000, dtype=np.float32))
    await kv.init_rows("rows", (100_003, 7), aps.Add(), std=1)
    rows = await kv.pull("rows", rows=np.arange(100_003))
    await kv.checkpoint()
    monkeypatch.setattr(exporting, "CHUNK", 100_000)
    monkeypatch.setattr("aps.serverside.checkpoint.shardfile.CHUNK", 100_000)
    tracemalloc.start()
    export(tmp_path, tmp_path / "out", None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < rows.nbytes / 2
    np.testing.assert_equal(
        safetensors.numpy.load_file(tmp_path / "out"), {"dense": dense, "rows": rows}
    )


@pytest.mark.long
def test_peft_loads_an_exported_adapter(saved, tmp_path):
    import peft

    def base():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))

    def loop(model, optimizer):
        for _ in range(2):
            model(x).square().sum().backward()
            optimizer.step()

    x, config = torch.ones(3), peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["2"])
    model = peft.get_peft_model(base(), config)
    model.base_model.model[0].lora_A.requires_grad_(False)
    saved(model, loop)
    (folder := tmp_path / "adapter").mkdir()
    assert export(tmp_path, folder / "adapter_model.safetensors", None, trained=True)[1] == 4
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base(), folder)(x), model(x))
    assert not base()(x).allclose(model(x))
