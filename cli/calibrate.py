"""`tilewave calibrate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..errors import TilewaveError
from . import options


def calibrate(
    host: Annotated[bool, typer.Option("--host", help="Fit this machine's costs of issuing operators.")] = False,
    out: Annotated[Path | None, typer.Option(help="The file to write. Default: where predictions look for it.")] = None,
    device: Annotated[str, typer.Option(help="cuda, cuda:N or cpu.")] = "cuda",
    as_json: options.Json = False,
) -> None:
    """Fit predictions of plain calls to this machine."""
    if not host:
        raise TilewaveError("say what to calibrate: tilewave calibrate --host")
    from ..workflows.calibrate_host import calibrate_host

    found = calibrate_host(device, out)
    if as_json:
        print(json.dumps(found._asdict() | {"path": str(found.path)}))
        return
    print(f"This host takes {found.slowness:.2f} times as long as a typical one. The fit is {found.error:.1%} off.")
    print(
        f"Saved in {found.path}. " + (f"Use it with: --host {out}" if out else "Plain calls are now predicted with it.")
    )
