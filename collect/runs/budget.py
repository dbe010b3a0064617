"""Checks the time budget of a collection or a survey."""

from ...errors import TilewaveError


def check_budget(seconds: float) -> None:
    if not seconds > 0:
        raise TilewaveError(f"the time budget must be above zero, got {seconds}")
