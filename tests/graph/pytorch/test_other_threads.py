"""A trace leaves the random numbers and the writes of other threads alone."""

import gc
import random
import sys
import threading
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import randrange
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tilewave import trace
from tilewave.graph.pytorch.threads import OtherThreads
from tilewave.graph.pytorch.weightless import weightless


class Body(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.layer = body, nn.Linear(4, 4)

    def forward(self, x):
        self.body(x)
        return self.layer(x)


@pytest.fixture
def meanwhile():
    """Do some work in another thread, and wait for it."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda work: thread.submit(work).result()


def seed():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def draw():
    return random.random(), randrange(10**9), random.gauss(), np.random.randn(), torch.rand(()).item()


def draw_in_every_way():
    ones = torch.ones(4)
    torch.randint(2, 9, (2,)), torch.randperm(5), torch.randn_like(ones), torch.poisson(ones), ones.multinomial(2)
    F.dropout(ones), nn.init.orthogonal_(torch.ones(2, 2)), torch.distributions.Beta(ones, ones).sample()
    with torch.random.fork_rng(devices=[]):
        seed()
    return draw()


def rerun_in_backward(work):
    model = Body(lambda _: work())
    model.forward = partial(checkpoint, model.forward, use_reentrant=True)
    return trace(nn.Sequential(nn.Linear(4, 4), model), (2, 4), train=True)


PLACES = {
    "forward": lambda work: trace(Body(lambda _: work()), (2, 4)),
    "checkpoint": rerun_in_backward,
    "constructor": lambda work: weightless(lambda: (work(), nn.Linear(4, 4))),
    "constructor with real weights": lambda work: weightless(lambda: (work(), nn.Linear(4, 4).bias.sum().item())),
}


@pytest.mark.parametrize("place", PLACES)
def test_other_threads_draw_as_if_there_were_no_trace(place, meanwhile, monkeypatch):
    found = []

    def work():
        draw_in_every_way()
        meanwhile(lambda: found.append(draw()))

    monkeypatch.setattr(nn.Linear, "reset_parameters", lambda _: None)  # The test's own layers draw nothing.
    seed()
    PLACES[place](work)
    found.append(draw())
    seed()
    assert len(found) > 1 and found == [draw() for _ in found]


def test_a_model_draws_what_a_real_call_would():
    seed()
    found = weightless(lambda: [draw(), draw()])
    assert found == [draw(), draw()]


def test_writes_of_another_thread_are_kept(meanwhile):
    def train():
        nonlocal count
        count += 1
        progress["steps"] += 1
        losses.append(0.5)
        record.steps += 1
        array[0] += 1
        tensor.add_(1)

    count, progress, losses, record = 0, {"steps": 0}, [], SimpleNamespace(steps=0)
    array, tensor = np.zeros(1), torch.zeros(())
    trace(Body(lambda _: (count, progress, losses, record, array, tensor, meanwhile(train))), (2, 4))
    assert [count, progress["steps"], len(losses), record.steps, array[0], tensor.item()] == [1] * 6


def test_the_calls_own_tensors_are_taken_back_from_among_another_threads_writes(meanwhile):
    def train():
        log["steps"] = record.steps = 1
        outputs.append("theirs")
        recent.append("theirs")

    def body(x):
        nonlocal latest
        outputs.append(x.relu())
        meanwhile(train)
        outputs.extend([{"copy": x.cpu()}, x.cpu().numpy()])
        log["old"] = log["new"] = record.output = slots[0] = latest = x
        recent.append(x)
        calls.add_(1)

    outputs, recent, slots, latest, calls = ["mine"], deque(), [None, None], None, torch.zeros(())
    log, record = {"old": 0}, SimpleNamespace()
    trace(Body(body), (2, 4))
    assert outputs == ["mine", "theirs", "theirs"] and list(recent) == ["theirs"] * 2  # Reading values takes two calls.
    assert (log, vars(record), slots, latest, calls.item()) == (
        {"old": 0, "steps": 1},
        {"steps": 1},
        [None] * 2,
        None,
        0,
    )


def test_a_thread_that_only_waits_does_not_keep_a_counter_from_being_undone():
    waiting, calls = threading.Condition(), []

    def wait():
        with waiting:
            waiting.notify()
            waiting.wait()

    with waiting:
        (thread := threading.Thread(target=wait, daemon=True)).start()
        waiting.wait()
    trace(nn.ReLU(), (4,))  # By its end the thread has long reached its wait.
    thread.join(0.05)
    trace(Body(lambda _: calls.append(1)), (2, 4))
    with waiting:
        waiting.notify()
    thread.join()
    assert calls == []


def test_settings_of_another_thread_are_kept(meanwhile, monkeypatch):
    def configure():
        torch.backends.cudnn.benchmark = True
        warnings.filterwarnings("error", "theirs")

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    weightless(lambda: meanwhile(configure))
    assert torch.backends.cudnn.benchmark and warnings.filters[0][1].pattern == "theirs"


def test_a_setting_that_another_thread_changes_is_not_taken_for_a_counter(predictor, meanwhile):
    def widen():
        nonlocal width
        width = 4096

    def block():
        layer = nn.Linear(1024, width)
        meanwhile(widen)
        return layer

    width = 8
    predictor.predict([partial(block)], (512, 1024))
    for wanted in (4096, 8, 512):
        width, expected = wanted, predictor.predict(nn.Linear(1024, wanted), (512, 1024))
        assert predictor.predict([partial(block)], (512, 1024)).ms == pytest.approx(expected.ms)


def test_the_frames_of_other_threads_are_read_only_while_nothing_is_collected(predictor, monkeypatch):
    """A collection at that moment lets the other thread return, and Python 3.11 then reads a frame that is gone."""
    current_frames, collecting = sys._current_frames, []

    def spy():
        collecting.append(gc.isenabled())
        return current_frames()

    monkeypatch.setattr(sys, "_current_frames", spy)
    predictor.predict([partial(Body, lambda x: None)], (8, 4))
    predictor.predict(Body(lambda x: None), (8, 4))
    assert collecting and not any(collecting) and gc.isenabled()


def test_a_generator_of_another_thread_may_yield_while_its_frame_is_read(monkeypatch):
    here = sys._getframe()

    class Yielding:
        f_globals, f_code, callers = here.f_globals, here.f_code, iter([here])
        f_back = property(lambda self: next(self.callers, None))

    frames = {threading.get_ident(): here, -1: Yielding()}
    monkeypatch.setattr(sys, "_current_frames", frames.copy)
    assert OtherThreads().may_have_run()
