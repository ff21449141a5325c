"""The tutorial's own blocks run in order, on two hosts, and print what the page says.

A `python` block is saved on both hosts, under the name in its first line. An `sh` block is typed on
the host that its first line names, or else on host1. A `text` block has lines that must then appear
where the last command was typed, or on the host named after `text`. The test waits for those lines
before it types more, as a reader does, and that alone orders the steps.
"""

import os
import re
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.jobs import MOMENT

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
BLOCK = re.compile(r"^```(\w+) ?(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
ADDRESSES = {"host1": "10.0.0.1", "host2": "10.0.0.2"}
PATIENCE = 60 * MOMENT
FINISHED = "the command's status is "

# What the page says will differ for a reader: how to find it in a line, and what may stand there.
VARYING = {
    r"(?<=accuracy )0\.99": r"(0\.9[5-9]|1\.00)",
    r"(?<=127\.0\.0\.1:)\d+": r"\d+",
    r"KEY": r"[\w-]+",
    r"\d+(?= updates per second)": r"[\d,.]+",
    r"(?<=loss )[\d.]+": r"[\d.e-]+",
    r"\d+(?= s ago)": r"\d+",
    r"(?<=version )\d+": r"\d{4,}",
    r"(?<=^server 10\.0\.0\.)1": r"[12]",  # whichever server's farewell came first
}


def pattern(shown):
    """A regular expression for the lines that the page's line `shown` stands for."""
    finder = "|".join(f"({each})" for each in VARYING)
    result, end = "", 0
    for found in re.finditer(finder, shown):
        result += re.escape(shown[end : found.start()])
        result += list(VARYING.values())[found.lastindex - 1]
        end = found.end()
    return result + re.escape(shown[end:])


class Terminal:
    """A shell on one host, with the folder and the network that a reader would have there."""

    def __init__(self, family, name, root, namespaces):
        self.name, self.folder = name, root / ADDRESSES[name] / "aps-tutorial"
        self.folder.mkdir(parents=True)
        self._unclaimed, self._partial = [], b""
        env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
            "PYTHONUNBUFFERED": "1",  # as on a real terminal
            "OMP_NUM_THREADS": "1",  # these hosts share their cores
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.shell = family.spawn(
            [*namespaces, "bash"], cwd=self.folder, env=env, bufsize=0, **pipes
        )
        # The hosts have no ssh. Each one's home is the folder that is named for its address.
        self.type(f'scp() {{ cp "$1" "{root}"/${{2/://}} "$3"; }}')

    def type(self, command):
        """Run one line, which must succeed."""
        self.shell.stdin.write(f'{command}\necho "{FINISHED}$?"\n'.encode())
        assert self.expect(rf".*{FINISHED}(\d+)")[1] == "0", f"{command!r} failed on {self.name}"

    def expect(self, wanted):
        """Wait for a line that matches, and that no earlier call has claimed."""
        deadline = time.monotonic() + PATIENCE
        while True:
            for line in self._unclaimed:
                if found := re.fullmatch(wanted, line):
                    self._unclaimed.remove(line)
                    return found
            if not self._read(deadline):
                pytest.fail(f"{self.name} never printed {wanted!r}")

    def forget(self):
        """Drop the lines so far, so that they can't pass for the next command's. Return them."""
        lines, self._unclaimed = self._unclaimed, []
        return lines

    def _read(self, deadline):
        output = self.shell.stdout
        ready = select.select([output], [], [], max(deadline - time.monotonic(), 0))[0]
        chunk = output.read(65536) if ready else b""
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        for line in lines:
            print(f"{self.name}: {line.decode()}")  # pytest shows these after a failure
            self._unclaimed.append(line.decode().rstrip())
        return bool(chunk)


@pytest.fixture
def hosts(alone, family, tmp_path):
    """Two network namespaces with a link between them. `alone` skips where there can be none."""
    first = Terminal(family, "host1", tmp_path, ["unshare", "--map-root-user", "--net"])
    as_its_root = ["nsenter", f"--target={first.shell.pid}", "--user", "--preserve-credentials"]
    second = Terminal(family, "host2", tmp_path, [*as_its_root, "unshare", "--net"])
    first.type(f"ip link add eth0 type veth peer name eth0 netns {second.shell.pid}")
    for host in (first, second):
        host.type(f"ip address add {ADDRESSES[host.name]}/24 dev eth0")
        host.type("ip link set lo up && ip link set eth0 up")
    return {"host1": [first], "host2": [second], "both": [first, second]}


@pytest.mark.long
def test_the_tutorial(hosts):
    current, unmentioned = hosts["host1"], []
    for language, named, text in BLOCK.findall(TUTORIAL.read_text()):
        lines = text.splitlines()
        if language == "python":
            for host in hosts["both"]:
                (host.folder / lines[0].removeprefix("# ")).write_text(text)
        elif language == "sh":
            current = hosts[lines.pop(0).split()[2] if text.startswith("# on ") else "host1"]
            for host in current:
                unmentioned += host.forget()
                for line in lines:
                    host.type(line)
        else:
            assert language == "text"
            for host in hosts[named] if named else current:
                for line in lines:
                    host.expect(pattern(line))
    for host in hosts["both"]:
        host.type("wait")  # the servers and the workers have all ended by themselves
        unmentioned += host.forget()
    assert not any("Traceback" in line for line in unmentioned)
