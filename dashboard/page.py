"""The page, as one file that needs nothing else. Live or saved, it arrives with its run in it."""

import base64
import hashlib
from importlib import resources
from string import Template

import msgspec

from aps.dashboard.history import Run

SCRIPTS = "uplot/uPlot.iife.min.js", "format.js", "charts.js", "sections.js", "main.js"
STYLES = "uplot/uPlot.min.css", "style.css"


class Page:
    def __init__(self) -> None:
        script = "\n".join([f"/* uPlot: {_read('uplot/LICENSE')} */", *map(_read, SCRIPTS)])
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        self._template = Template(_read("index.html"))
        self._parts = {"script": script, "digest": digest, "style": "".join(map(_read, STYLES))}

    def render(self, run: Run, *, live: bool) -> str:
        # With no "<", nothing in it can close its element.
        data = msgspec.json.encode({"run": run, "live": live}).decode().replace("<", r"\u003c")
        return self._template.substitute(self._parts, data=data)


def _read(name: str) -> str:
    return (resources.files("aps.dashboard") / "static" / name).read_text("utf-8")
