import signal
import subprocess

import pytest

from aps.base.processes import Family


def test_a_child_is_ended_though_ctrl_c_comes_as_it_starts(monkeypatch):
    def interrupted(*arguments, **options):
        children.append(popen(*arguments, **options))
        signal.raise_signal(signal.SIGINT)
        return children[0]

    children, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # it may be ignored
    try:
        with pytest.raises(KeyboardInterrupt), Family() as family:
            family.spawn(["sleep", "30"])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert children[0].returncode == -signal.SIGINT
