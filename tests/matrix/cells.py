"""The matrix: what each cell installs, and which tests it runs."""

from typing import Literal, NamedTuple

from tests.matrix.project import LOWEST_PYTHON, PYTHONS

TEST_TOOLS = (
    "hypothesis", "playwright", "psutil", "pytest", "pytest-asyncio", "pytest-timeout",
    "pytest-xdist", "tqdm", "trustme",
)  # fmt: skip

# No file in these three groups imports an extra. The demo is in test_platforms.py.
EVERYWHERE = (
    "base/test_platforms.py",
    "manual/test_readme.py",
    "protocol/test_frames.py",
    "transport/test_shm.py",
)
OF_PYTHON = "base/test_access.py", "test_blocking.py"
OF_LIBRARIES = (
    "serverside/test_checkpoint_faults.py",
    "cli/test_cli.py",
    "dashboard/test_dashboard.py",
    "discovery/test_etcd.py::test_servers_take_shards_then_backups_then_wait_and_all_stop",
)
OF_EXTRA = {
    "torch": ("torch/test_torch.py", "torch/test_loops.py"),
    "ray": ("launch/test_launchers.py::test_servers_as_ray_actors",),
    "cuda12": ("kernels/test_kernels.py",),
    "cuda13": ("kernels/test_kernels.py",),
}
NEEDS_TORCH = "manual/test_readme.py::test_a_program_of_the_readme[PyTorch]"


class Cell(NamedTuple):
    python: str | None  # a package of conda-forge's, or None for the Python that runs the matrix
    versions: Literal["pinned", "lowest", "newest"] = "pinned"
    extras: tuple[str, ...] = ("torch",)
    tests: tuple[str, ...] = OF_PYTHON  # beside those that run everywhere, and those of its extras
    newest_etcd: bool = False


CELLS = {
    **{version: Cell(f"python={version}") for version in PYTHONS},
    "conda": Cell("python"),
    "lowest": Cell(f"python=={LOWEST_PYTHON}", "lowest", ("torch", "ray", "cuda12"), OF_LIBRARIES),
    "newest": Cell(f"python={PYTHONS[-1]}", "newest", ("torch", "ray", "cuda13"), OF_LIBRARIES),
    "etcd": Cell(None, newest_etcd=True),
}
