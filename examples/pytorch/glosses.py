"""The text of the language examples: WordNet's definitions, which are about 9 MB of English.

WordNet is Princeton University's (Miller, 1995). Install Debian's wordnet-base, or give an example
--text with a file of your own.
"""

import random
import sys
from pathlib import Path

WORDNET = Path("/usr/share/wordnet")


def load(path=None):
    """Text to train on, and a twentieth as much that is held out."""
    try:
        if path:
            lines = path.expanduser().read_text("utf-8-sig").splitlines()
        else:
            files = (WORDNET / f"data.{part}" for part in ("noun", "verb", "adj", "adv"))
            entries = (line for file in files for line in file.read_text().splitlines())
            lines = [entry.partition(" | ")[2].strip() for entry in entries if " | " in entry]
    except OSError as error:
        sys.exit(
            f"{error}; " + ("check --text" if path else "install wordnet-base, or pass --text")
        )
    except UnicodeError:
        sys.exit(f"{path} is not plain text in UTF-8; unpack it, or save it in that encoding")
    random.Random(0).shuffle(lines)
    text = "\n".join(lines)
    if len(text) < 100_000:
        sys.exit(f"{path} has {len(text):,} characters; use a text of at least 100,000")
    return text[len(text) // 20 :], text[: len(text) // 20]
