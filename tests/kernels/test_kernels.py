import ast
import gc
import importlib
import re
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import aps
from aps.kernels.codec import Codec
from aps.kernels.cpu import CpuBackend
from aps.kernels.source import Variant, formula_source
from aps.spec.optimizers import BUILT_IN
from tests.support.plugin import cautious, lion

FLOAT32 = np.dtype(np.float32)
EVERY_RULE = [
    *(kind() for kind in BUILT_IN),
    aps.SGD(momentum=0.9),
    aps.Adam(amsgrad=True),
    aps.RMSprop(momentum=0.9, centered=True),
    lion(),
    cautious(),
]


@pytest.mark.parametrize("rule", EVERY_RULE, ids=lambda rule: rule.kind)
def test_cpu_kernels_are_vectorised_in_single_precision(rule):
    kernel = CpuBackend().kernel(Variant.of(rule, FLOAT32))
    fresh = type(kernel)(kernel.py_func, targetoptions=kernel.targetoptions)  # not from the cache
    fresh.compile(kernel.signatures[0])
    code = fresh.inspect_llvm(kernel.signatures[0])
    assert re.search(r"store <\d+ x float>", code)
    assert not re.search(r"fpext <\d+ x float>", code)


def test_two_servers_in_one_process_can_compile_at_once():
    variant, others, thresholds = Variant.of(aps.SGD(), FLOAT32), [], gc.get_threshold()

    def compile_another_in_mid_parse(*_):
        if not others and any(isinstance(young, ast.AST) for young in gc.get_objects(0)):
            gc.set_threshold(*thresholds)
            others.append(pool.submit(CpuBackend().kernel, variant))
            wait(others, timeout=0.5)  # in vain, if it waits its turn

    with ThreadPoolExecutor(1) as pool:
        gc.collect()
        gc.callbacks.append(compile_another_in_mid_parse)
        gc.set_threshold(1)
        try:
            kernel = CpuBackend().kernel(variant)
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(compile_another_in_mid_parse)
    assert kernel.signatures == others[0].result().signatures


@pytest.fixture
def cuda():
    pytest.importorskip("cupy", reason="CuPy is for Linux only")
    return importlib.import_module("aps.kernels.cuda_source")


def has_a_kernel(source, options=()):
    import cupy
    from cuda.pathfinder import find_nvidia_header_directory

    ours = Path(cupy.__file__).parent / "_core/include"
    folders = [ours, *(ours / "cupy/_cccl").iterdir(), find_nvidia_header_directory("cudart")]
    options += ("-arch=sm_90", "--device-as-default-execution-space")
    program = cupy.cuda.compiler._NVRTCProgram(source, method="cubin")
    binary, _ = program.compile((*options, *(f"-I{folder}" for folder in folders)))
    return binary.startswith(b"\x7fELF") and b".text.update" in binary


@pytest.mark.long
@pytest.mark.parametrize("rule", EVERY_RULE, ids=lambda rule: rule.kind)
def test_every_rule_compiles_for_a_gpu(cuda, rule):
    for dtype in "float32", "int64" if rule.takes_integers else "float64":
        assert has_a_kernel(*cuda.transpile(Variant.of(rule, np.dtype(dtype))))


@pytest.mark.parametrize("rule", [aps.Assign(), aps.SGD(), aps.Adam()], ids=lambda rule: rule.kind)
def test_the_kernels_for_rows_compile_for_a_gpu(cuda, rule):
    assert has_a_kernel(*cuda.transpile(Variant.of(rule, FLOAT32, by_row=True)))
    assert has_a_kernel(cuda.gather_source(FLOAT32))


def test_a_rule_must_return_all_its_state():
    @aps.rule(state=["m"])
    def forgetful(p, g, m):
        return p - g

    with pytest.raises(aps.UsageError, match="the new value, the new m"):
        formula_source(Variant.of(forgetful(), FLOAT32))


def test_a_rule_cannot_look_at_the_whole_tensor():
    @aps.rule()
    def centred(p, g):
        return p - (g - np.mean(g))

    with pytest.raises(aps.UsageError, match=r"calls np\.mean"):
        formula_source(Variant.of(centred(), FLOAT32))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_convert_exactly_as_numpy_converts_them(dtype):
    codec = Codec(np.dtype(dtype).name)
    halves, block = np.arange(2**16, dtype=np.uint16), np.zeros(2**16, np.float32)
    block.view(np.uint16)[: 2**16] = halves
    assert not codec.decode(block, 2**16)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(block, halves.view(dtype).astype(np.float32))
        # Every half, every tie between two, and their neighbours
        tie = 1 << (12 if dtype is np.float16 else 15)
        bits = block.view(np.uint32)[:, None] + np.array([0, 1, tie - 1, tie, tie + 1], np.uint32)
        noise = np.random.default_rng(0).integers(2**32, size=2**20, dtype=np.uint32)
        singles = np.append(bits, noise).view(np.float32)
        got = np.frombuffer(codec.encode(singles), dtype)
        np.testing.assert_array_equal(got.astype(float), singles.astype(dtype).astype(float))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("poison", [np.nan, -np.nan, np.inf, -np.inf])
def test_the_finite_check_misses_no_position(dtype, poison):
    codec, block = Codec(np.dtype(dtype).name), np.full(200, -np.finfo(dtype).max, dtype)
    for position in reversed(range(200)):
        block[position] = poison
        assert not codec.decode(block, position + 1)
        assert codec.decode(block, position)
