"""Runs calls in parallel processes, each with one thread."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

Call = Callable[[], Any]  # Usually a `functools.partial`, which can be sent to another process.


def in_parallel(jobs: int, calls: Iterable[Call]) -> Iterator[Any]:
    """Run the calls in `jobs` processes, and yield their results in order.

    Each gets one thread, which keeps results independent of `jobs`. With several jobs, the calls start at once.
    """
    import joblib

    tasks = map(joblib.delayed(with_one_thread), calls)
    results: Iterator[Any] = joblib.Parallel(jobs, return_as="generator", max_nbytes=None, batch_size=1)(tasks)
    return results


def with_one_thread(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a function with one thread for PyTorch and for NumPy, whose sums would otherwise depend on the cores."""
    import threadpoolctl
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpoolctl.threadpool_limits(1, user_api="blas"):
            return function(*arguments, **options)
    finally:
        torch.set_num_threads(threads)
