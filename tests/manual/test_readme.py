"""The README's programs run, and print what their comments say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = re.compile(r"```python\n(.*?)```\n(?:\n```sh\n(.*?)```)?", re.DOTALL)
PROGRAMS = [
    pytest.param(program, command, id=section.partition("\n")[0])
    for section in (ROOT / "README.md").read_text().split("\n## ")
    for program, command in PROGRAM.findall(section)
]


@pytest.mark.parametrize(("program", "command"), PROGRAMS)
def test_a_program_of_the_readme(tmp_path, program, command):
    (tmp_path / "train.py").write_text(program)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(
        command or "python train.py", shell=True, cwd=tmp_path, env=env, text=True
    )
    promised = program.rpartition("# ")[2].strip()
    assert set(re.sub(r"(?m)^\[\d+\] ", "", output).splitlines()) == {promised}
