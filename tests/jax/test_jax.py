"""With one worker, a JAX loop gives the weights that it gives with optax alone."""

import asyncio

import numpy as np
import pytest

import aps

pytestmark = pytest.mark.long  # JAX is slow to load


@pytest.fixture(autouse=True)
async def job(serve, monkeypatch):
    global jax, jnp, optax
    import jax
    import jax.numpy as jnp
    import optax

    import aps.jax  # noqa: F401

    job = await serve(2)
    monkeypatch.setenv("APS_ADDRESS", job.address)
    return job


def network(seed=0):
    first, second = jax.random.split(jax.random.key(seed))
    layers = [{"w": jax.random.normal(first, (3, 40))}, {"w": jax.random.normal(second, (40,))}]
    return {"layers": layers, "scale": jnp.array(0.5), "nothing": None}


def gradient(params, number):
    def loss(params):
        x = jax.random.normal(jax.random.key(number), (8, 3))
        first, second = params["layers"]
        return jnp.mean((jnp.tanh(x @ first["w"]) @ second["w"] * params["scale"] - 1) ** 2)

    return jax.grad(loss)(params)


def with_optax(params, steps, after_step=lambda params: params):
    optimizer = optax.adam(0.01)
    state = optimizer.init(params)
    for number in range(steps):
        updates, state = optimizer.update(gradient(params, number), state)
        params = after_step(optax.apply_updates(params, updates))
    return params


def assert_same(tree, reference, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, tolerance), tree, reference)


def the_jobs(like):
    with aps.jax.attach(like, readonly=True) as reader:
        return reader.params


@pytest.mark.parametrize("consistency", [aps.Async(), aps.Sync()], ids=repr)
def test_a_rule_on_the_servers(consistency, caplog):
    with aps.jax.attach(network(), aps.Adam(lr=0.01), consistency=consistency) as ps:
        for number in range(5):
            params = ps.step(gradient(ps.params, number))
        assert ps.steps_done == 5
    assert_same(params, with_optax(network(), 5))
    assert_same(the_jobs(network(1)), params, 0)
    assert not caplog.messages


@pytest.mark.parametrize(
    "algorithm",
    [
        aps.Downpour(),
        aps.Downpour(2),
        aps.Averaging(2),
        aps.DiLoCo(2, outer=aps.SGD(1.0)),
        aps.DiLoCo(4, outer=aps.SGD(1.0), fragments=2),
    ],
    ids=repr,
)
def test_a_local_step_with_optax(algorithm):
    with aps.jax.attach(network(), algorithm=algorithm) as ps:
        with_optax(ps.params, 5, ps.after_step)
    assert_same(ps.params, with_optax(network(), 5))
    assert_same(the_jobs(network(1)), ps.params, 0)


def test_no_array_that_jax_has_had_ever_changes():
    first, kept = {"w": jnp.zeros(100_000)}, []
    with aps.jax.attach(first, aps.Add()) as ps:
        for number in range(1, 13):
            values = ps.step({"w": jnp.ones(100_000)})["w"]
            if number % 3 == 0:  # the memory of the others is used again
                kept.append((number, values if number % 2 else np.asarray(values)))
        donated = jax.jit(lambda params: params["w"] * 2, donate_argnums=0)(ps.step(first))
        ps.snapshot(), ps.barrier(), ps.step({"w": jnp.ones(100_000)})
    assert all(
        (values == number).all() for number, values in [(0, first["w"]), (24, donated), *kept]
    )


def test_leaves_of_every_kind(tmp_path):
    def tree(value):
        numbers = {"half": jnp.full(2, value, jnp.bfloat16), "wave": jnp.full(2, value * 1j)}
        return numbers, jnp.full(1, value, jnp.int32), float(value), jax.random.key(0), "relu"

    with aps.jax.attach(tree(1), aps.Add()) as ps:
        ps.step(({"half": jnp.ones(2), "wave": jnp.ones(2, jnp.complex64)}, None, 2.0))
    numbers, count, scalar, _, name = the_jobs(tree(5))
    assert (numbers["half"].dtype, numbers["half"][0], numbers["wave"][0]) == (
        "bfloat16",
        2,
        1 + 1j,
    )
    assert (count[0], scalar, name) == (1, 3, "relu")


def test_a_reader_follows_a_torch_learner():
    import torch

    import aps.torch

    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    like = [{"weight": jnp.zeros((3, 2)), "bias": jnp.zeros(3)}]
    with aps.torch.attach(model) as learner, aps.jax.attach(like, readonly=True) as reader:
        for version in reader.follow():
            assert_same(
                reader.params[0], {k: v.numpy() for k, v in model[0].state_dict().items()}, 0
            )
            if version == 2:
                break
            model[0].reset_parameters()
            learner.send_param(), learner.wait()


async def test_an_evicted_worker_goes_on(job, caplog):
    with aps.jax.attach(jnp.zeros(2), aps.Add(), consistency=aps.Sync()) as ps:
        before = ps.step(jnp.ones(2))
        await job.evict(ps)
        assert (ps.step(jnp.ones(2))[0], before[0], len(caplog.messages)) == (2, 1, 1)


async def test_two_workers_under_sync_take_the_mean():
    workers = [
        aps.jax.attach(jnp.zeros(2), aps.Add(), consistency=aps.Sync(), workers=2) for _ in "ab"
    ]
    steps = (asyncio.to_thread(ps.step, jnp.full(2, 1.0 + 2 * ps.rank)) for ps in workers)
    assert [params[0] for params in await asyncio.gather(*steps)] == [2, 2]
    for ps in workers:
        ps.stop()


def test_mistakes_are_named_and_change_nothing():
    with pytest.raises(aps.UsageError, match=r"optax.*after_step"):
        aps.jax.attach(network(), optax.adam(0.1))
    with aps.jax.attach(network(), aps.SGD(lr=1)) as ps:
        good = gradient(ps.params, 0)
        with pytest.raises(aps.NonFiniteError, match="'scale'"):
            ps.step(good | {"scale": jnp.array(jnp.nan)})
        with pytest.raises(aps.MismatchError, match=r"'scale' was float32 \(\).*\(2,\) in grads"):
            ps.step(good | {"scale": jnp.ones(2)})
        with pytest.raises(aps.UsageError, match=r"outside jax\.jit"):
            jax.jit(ps.step)(good)
        with pytest.raises(aps.UsageError, match=r"call step\(grads\)"):
            ps.after_step(ps.params)
        assert_same(ps.params, network(), 0)
