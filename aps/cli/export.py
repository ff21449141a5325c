"""aps export"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from aps.cli.server_options import parse_path


def export(
    folder: Annotated[
        Path,
        typer.Argument(
            parser=parse_path, metavar="FOLDER", help="A --checkpoint-dir, or one checkpoint in it."
        ),
    ],
    file: Annotated[
        Path,
        typer.Argument(parser=parse_path, metavar="FILE", help="The safetensors file to write."),
    ],
    table: Annotated[str | None, typer.Option(help="Only this table, model or store.")] = None,
    tensor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Only tensors that match, such as 'encoder.*'. May be repeated."
        ),
    ] = None,
    trained: Annotated[
        bool, typer.Option("--trained", help="Leave out frozen parameters and buffers.")
    ] = False,
) -> None:
    """Write the newest checkpoint's tensors under their own names."""
    from aps.serverside.checkpoint.export import export as write

    logging.basicConfig(format="aps: %(message)s")
    number, tensors = write(folder, file, table, tensor or (), trained=trained)
    count = f"{tensors:,} tensor{'s' * (tensors != 1)}"
    print(f"wrote {file} as safetensors, with {count} of checkpoint {number}")
