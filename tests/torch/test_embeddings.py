"""With one worker, aps's embeddings train as torch's do."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import aps
import aps.torch
from aps.serverside.checkpoint.export import export

COUNT, WIDTH = 50, 6


@pytest.fixture
async def job(serve, monkeypatch, tmp_path):
    job = await serve(2, checkpoint_dir=tmp_path / "saved")
    monkeypatch.setenv("APS_ADDRESS", job.address)
    return job


class Net(nn.Module):
    def __init__(self, library, mode="mean", **options):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(WIDTH, 1)
        self.words = library.Embedding(COUNT, WIDTH, padding_idx=3, **options)
        self.bags = library.EmbeddingBag(COUNT, WIDTH, mode=mode, padding_idx=-1, **options)

    def forward(self, seed):
        ids = torch.randint(COUNT, (3, 8, 4), generator=torch.Generator().manual_seed(seed))
        x = self.words(ids[0]).sum(1) * self.words(ids[1, :, 0].int())
        return self.head(x + self.bags(ids[2].flatten(), torch.arange(0, 32, 4))).square().mean()


def plainly(model, optimizer):
    for step in range(5):
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()


def with_clipping_accumulation_and_a_schedule(model, optimizer):
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2)
    for step in range(5):
        model(100).backward()  # and then thrown away
        model.zero_grad(set_to_none=step % 2)
        for part in range(2):
            model(2 * step + part).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()


def with_a_scaler_that_overflows(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(model(step) * (torch.inf if step == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


def with_a_penalty_a_closure_and_clipping_in_a_hook(model, optimizer):
    def closure():
        optimizer.zero_grad()
        rest = (p for name, p in model.named_parameters() if not name.endswith("s.weight"))
        (sum(p.square().sum() for p in rest) + model(0)).backward()

    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    for _ in range(3):
        optimizer.step(closure)
    optimizer.register_step_pre_hook(clip)
    for _ in range(3):
        closure()
        optimizer.step()


def thawing_later(model, optimizer):
    plainly(model, optimizer)
    optimizer.add_param_group({"params": model.words.requires_grad_().parameters()})
    plainly(model, optimizer)


@pytest.mark.parametrize(
    ("loop", "make", "algorithm", "mode"),
    [
        (plainly, lambda p: optim.Adagrad(p, 0.1), aps.Downpour(), "sum"),
        (plainly, lambda p: optim.SGD(p, 0.01), aps.DiLoCo(2, outer=aps.SGD(1)), "max"),
        (with_clipping_accumulation_and_a_schedule, lambda p: optim.SGD(p, 0.1), None, "mean"),
        (
            with_a_penalty_a_closure_and_clipping_in_a_hook,
            lambda p: optim.SGD(p, 0.1),
            None,
            "mean",
        ),
        (thawing_later, lambda p: optim.SGD(p, 0.01), None, "mean"),
        (with_a_scaler_that_overflows, lambda p: optim.SGD(p, 0.01), None, "mean"),
        (with_a_scaler_that_overflows, lambda p: optim.SGD(p, 0.01, fused=True), None, "mean"),
    ],
)
def test_a_loop_gives_torchs_weights(job, tmp_path, loop, make, algorithm, mode):
    reference, model = Net(nn, mode), Net(aps.torch, mode)
    for each in reference, model:
        each.words.requires_grad_(loop is not thawing_later)
    optimizer = make(p for p in model.parameters() if p.requires_grad)
    with aps.torch.attach(model, optimizer, algorithm=algorithm or aps.Downpour()) as ps:
        for name in "words", "bags":
            getattr(model, name).assign(range(COUNT), getattr(reference, name).weight)
        loop(model, optimizer)
        ps.barrier()
        ps.checkpoint()
        ps.wait()
    loop(reference, make(p for p in reference.parameters() if p.requires_grad))
    export(tmp_path / "saved", tmp_path / "out", None)
    exported = safetensors.torch.load_file(tmp_path / "out")
    torch.testing.assert_close(exported, dict(reference.state_dict()), atol=1e-5, rtol=1e-4)


def test_a_model_of_one_embedding_with_its_own_rule_and_a_reader(job):
    model = aps.torch.Embedding(COUNT, 2, padding_idx=0, optimizer=aps.SGD(lr=1), std=0)
    reader, ids = copy.deepcopy(model), torch.tensor([0, 7, 7])
    with aps.torch.attach(model, optimizer := optim.AdamW(model.parameters())) as ps:
        model(ids).sum().backward()
        optimizer.step()
        ps.wait()
        with aps.torch.attach(reader, readonly=True), torch.no_grad():
            assert reader(ids)[:, 0].tolist() == [0, -2, -2]


class Subclass(optim.SGD):
    def step(self):
        super().step()


@pytest.mark.parametrize("kind", [optim.SGD, Subclass])
def test_a_local_optimizer_that_edits_its_gradients_leaves_the_rows_alone(job, kind):
    model, ids = aps.torch.Embedding(COUNT, 1, optimizer=aps.SGD(lr=1), std=0), torch.tensor([7])
    optimizer = kind(model.parameters(), 1, momentum=0.9, nesterov=True, foreach=True)
    with aps.torch.attach(model, optimizer, algorithm=aps.DiLoCo(9)):
        for _ in range(3):
            optimizer.zero_grad()
            model(ids).sum().backward()
            optimizer.step()
        assert model(ids).item() == -3


def test_prefetched_rows_are_those_of_that_moment(job):
    model, ids = aps.torch.Embedding(COUNT, 1, std=0), torch.tensor([[4, 2]])
    with aps.torch.attach(model, optimizer := optim.SGD(model.parameters(), 1)):
        model(ids).sum().backward()
        model.prefetch(ids)
        optimizer.step()
        assert [model(each).sum().item() for each in (ids[0, 0], ids, ids)] == [-1, 0, -2]


def test_a_prefetch_that_is_left_unused_expires(job):
    model, ids = aps.torch.Embedding(COUNT, 1, std=0), torch.tensor([4, 2])
    with aps.torch.attach(model, optimizer := optim.SGD(model.parameters(), 1)):
        model.prefetch(ids[:1])
        for _ in range(9):
            model(ids).sum().backward()
            optimizer.step()
        assert model(ids[:1]).item() == -9


def test_first_values_padding_freezing_and_the_state_dict(job):
    model, ids = Net(aps.torch, std=0.5), torch.arange(COUNT)
    model.words.requires_grad_(False)
    with aps.torch.attach(model, optimizer := optim.SGD(model.parameters(), 0.01)):
        before = model.words(ids)
        plainly(model, optimizer)
        assert torch.equal(model.words(ids), before)
        assert before.any(1).tolist() == [row != 3 for row in range(COUNT)]
        assert before.std().item() == pytest.approx(0.5, abs=0.1)
        assert list(model.state_dict()) == ["head.weight", "head.bias"]
        copy.deepcopy(model).load_state_dict(model.state_dict())


def test_mistakes_are_named(job):
    model = Net(aps.torch)
    with pytest.raises(aps.UsageError, match="attach"):
        model(0)
    with pytest.raises(AttributeError, match="on the servers"):
        nn.init.zeros_(model.words.weight)
    with pytest.raises(aps.UsageError, match="assign"):
        model.load_state_dict(Net(nn).state_dict())
    with pytest.raises(aps.UsageError, match="rule of its own"):
        aps.torch.attach(model, optim.Rprop(model.parameters()), algorithm=aps.DiLoCo(2))
    with pytest.raises(aps.UsageError, match=r"lacks embedding 'words\.weight'"):
        aps.torch.attach(model, optim.SGD(model.head.parameters(), 0.1))
    with aps.torch.attach(model, optimizer := optim.SGD(model.parameters(), 0.1)):
        with pytest.raises(aps.MismatchError, match=r"words\.weight.*no row 50"):
            model.words(torch.tensor([COUNT]))
        with pytest.raises(aps.UsageError, match="float32"):
            model.words(torch.ones(1))
        before = model.words(ids := torch.tensor([1]))
        (before * torch.nan).sum().backward()
        with pytest.raises(aps.NonFiniteError, match="words"):
            optimizer.step()
        assert torch.equal(model.words(ids), before)
