"""Describes LSTMs, GRUs and plain recurrent layers, with the algorithm that PyTorch asks cuDNN for.

The standard algorithm launches kernels for each time step. The two persistent ones loop inside a single kernel, so a
step costs them something else altogether. The rules for choosing are those in PyTorch's `cudnn/RNN.cpp`, for a
data-centre card.
"""

from ..graph.arguments import Recurrent
from ..graph.op import Op
from .access import Row, alignment

_PLAIN_GATES, _GRU_GATES = 1, 3


def recurrent(op: Op) -> Row:
    rnn, (length, batch, _) = Recurrent.of(op), op.outputs[0].shape
    hidden, step_weights = (rnn.hx[1] if op.base_name == "lstm" else rnn.hx).shape[-1], rnn.params[1]
    gates, chains = step_weights.shape[0] // hidden, rnn.num_layers * (1 + rnn.bidirectional)
    return {
        "length": length,
        "batch": batch,
        "features": rnn.input.shape[-1],
        "hidden": hidden,
        "hidden_align": alignment(hidden),
        "gates": gates,
        "layers": rnn.num_layers,
        "bidirectional": rnn.bidirectional,
        "step_bytes": step_weights.nbytes,
        "step_flops": 2 * batch * step_weights.numel,
        "steps": 4 * length * rnn.num_layers,
        "flops": 2 * length * batch * sum(weight.numel for weight in rnn.params),
        "training": rnn.train,
        "features_align": alignment(rnn.input.shape[-1]),
        "chains": chains,  # Each has weights of its own, and may overlap with the others.
        "chain_bytes": chains * step_weights.nbytes,
        "cells": batch * hidden,
        "small_forward": hidden <= (384 if gates == _PLAIN_GATES else 192),
        "small_backward": hidden <= (256 if gates == _PLAIN_GATES else 128),
        "persistent": chains == 1 and gates != _GRU_GATES and _suits_persistence(rnn, batch, hidden),
    }


def _suits_persistence(rnn: Recurrent, batch: int, hidden: int) -> bool:
    aligned = hidden % 128 == rnn.input.shape[-1] % 128 == batch % 8 == 0
    return rnn.input.dtype == "float16" and aligned and hidden <= 1024 and batch <= 128
