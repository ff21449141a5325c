"""What differs between builds of Python, and between kernels. `make matrix` has the real builds."""

import ast
import contextlib
import importlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import psutil
import pytest

import aps
from aps.arrays.shared import sealed
from aps.base.limits import BLOCK_BYTES
from aps.base.processes import python
from aps.transport import tcp
from tests.support.jobs import eventually

# Their names depend on the headers that Python was built against.
SYSTEM_MODULES = {"errno", "fcntl", "mmap", "os", "resource", "select", "socket"}
AS_CONDAS_PYTHON = """
import fcntl, os, socket
lacking = "memfd_create", "MFD_", "F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_", "TCP_NOTSENT_LOWAT"
for module in fcntl, os, socket:
    for name in dir(module):
        if name.startswith(lacking):
            delattr(module, name)
"""


def source_nodes():
    """Every node of aps's source, with its file."""
    for folder, _, files in os.walk(aps.__path__[0], followlinks=True):
        for path in (Path(folder, file) for file in files if file.endswith(".py")):
            yield from ((path, node) for node in ast.walk(ast.parse(path.read_text())))


def output_of(program, **options):
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, **options
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_this_python_has_every_system_name_in_the_source():
    used = set()
    for _, node in source_nodes():
        match node:
            case ast.Attribute(ast.Name(module), name) if module in SYSTEM_MODULES:
                used.add((module, name))
            case ast.ImportFrom(module, names) if module in SYSTEM_MODULES:
                used.update((module, each.name) for each in names)
    assert ("select", "POLLRDHUP") in used
    assert [each for each in used if not hasattr(importlib.import_module(each[0]), each[1])] == []


def test_no_annotation_uses_a_name_that_its_class_defines():
    """From Python 3.14, an annotation is evaluated after its class, and finds the member."""
    clashes = []
    for path, node in source_nodes():
        if isinstance(node, ast.ClassDef):
            members, annotations = set(), []
            for statement in node.body:
                match statement:
                    case ast.AnnAssign(ast.Name(name), annotation):
                        members.add(name)
                        annotations.append(annotation)
                    case ast.FunctionDef() | ast.AsyncFunctionDef():
                        members.add(statement.name)
                        annotations += filter(None, [statement.returns])
                        arguments = (a for a in ast.walk(statement.args) if isinstance(a, ast.arg))
                        annotations += filter(None, (a.annotation for a in arguments))
            used = {n.id for each in annotations for n in ast.walk(each) if isinstance(n, ast.Name)}
            clashes += [f"{path.name}: {node.name}.{name}" for name in used & members]
    assert clashes == []


def test_what_msgspec_cannot_decode_is_a_value_error():
    """The readers of etcd's answers count on it, and releases before 0.21 don't keep to it."""
    with pytest.raises(ValueError, match="malformed"):
        msgspec.json.decode(b"<html>")


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_job_needs_none_of_the_names_that_condas_python_lacks(tmp_path, transport):
    (tmp_path / "sitecustomize.py").write_text(AS_CONDAS_PYTHON)  # for the server's process too
    program = f"""if True:
        import os, aps
        from aps.arrays.shared import arena
        param, grad = aps.zeros(10**6), aps.zeros(10**6)
        grad[:] = 1
        with aps.LocalCluster() as cluster, aps.blocking.Client(
            param, grad, address=cluster.address, optimizer=aps.Add(), transport={transport!r}
        ) as ps:
            ps.step()
        print(hasattr(os, "memfd_create"), param.min(), arena.find(grad.data.cast("B")) is not None)
    """
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert output_of(program, env=os.environ | {"PYTHONPATH": path}) == "False 1.0 True\n"


def test_a_connection_keeps_one_unsent_block_in_the_kernel():
    option = getattr(socket, "TCP_NOTSENT_LOWAT", tcp.TCP_NOTSENT_LOWAT)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sock,
    ):
        tcp._tune(sock)
        assert sock.getsockopt(socket.IPPROTO_TCP, option) == BLOCK_BYTES


def test_a_sealed_file_grows_but_neither_shrinks_nor_is_inherited():
    with os.fdopen(sealed("test", 4096), "r+b") as file:
        file.truncate(8192)
        with pytest.raises(PermissionError):
            file.truncate(4096)
        assert not os.get_inheritable(file.fileno())


async def test_the_demo_learns_through_shared_memory(family):
    demo = family.spawn(python("aps", "demo", "--json"), stdout=subprocess.PIPE)
    parent, sharing = psutil.Process(demo.pid), set()

    def watch():
        for child in parent.children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):  # it has ended
                if child.pid not in sharing and "aps.demo.worker" in child.cmdline():
                    rings = Path(f"/proc/{child.pid}/maps").read_text().count("memfd:aps-rings")
                    sharing.update([child.pid] if rings == 2 else [])  # with both servers
        return len(sharing) == 2 or demo.poll() is not None

    await eventually(watch, 150)
    output = demo.communicate()[0]
    assert demo.returncode == 0
    assert json.loads(output)["accuracy"] >= 0.95
    assert len(sharing) == 2


def test_freed_arrays_leave_nothing_where_shared_pages_cannot_be_given_back():
    """As under gVisor. This kernel refuses the advice because it doesn't know the number."""
    program = """if True:
        import mmap, os, psutil, aps
        from aps.arrays.shared import arena
        mmap.MADV_REMOVE = 9999
        before = psutil.Process().memory_info().vms
        for _ in range(20):
            array = aps.zeros(50_000_000, "uint8")
            assert not array.any()
            array[:] = 1
            del array
        print(os.fstat(arena.file).st_blocks, psutil.Process().memory_info().vms - before < 10**7)
    """
    assert output_of(program) == "0 True\n"


def test_the_place_of_an_array_that_was_locked_in_memory_is_used_again():
    """The system refuses to take locked pages back, until they are unmapped."""
    program = """if True:
        import ctypes, os, aps
        from aps.arrays.shared import arena
        for _ in range(3):
            array = aps.zeros(1000, "uint8")
            assert not array.any()
            array[:] = 1
            assert ctypes.CDLL(None).mlock(array.ctypes, ctypes.c_size_t(1000)) == 0
            del array
        print(os.fstat(arena.file).st_size // os.sysconf("SC_PAGE_SIZE"))
    """
    assert output_of(program) == "1\n"
