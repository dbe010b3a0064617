"""Guesses an operator's GPU time, well enough to keep sweeps affordable and to choose how many calls a graph holds."""

from ...graph.op import Op
from ...graph.operators.gradients import forward_of
from ...graph.operators.writes import written_elements
from ..layers.kinds import SAMPLING


def touched_bytes(op: Op) -> int:
    copies = 3 if op.kind == "optimizer" else 1  # With gradients and states.
    return copies * sum(tensor.span * tensor.item_bytes for tensor in (*op.inputs, *op.outputs))


def rough_us(op: Op) -> float:
    if op.is_gradient:
        return (1.5 if op.traits.gradient_of == "conv" else 3) * rough_us(forward_of(op))
    kind, output = SAMPLING[op.kind], op.outputs[0]
    macs_per_us = 4e8 if op.kind == "matmul_8bit" else 2.5e8 if output.item_bytes == 2 else 1.2e8 if op.tf32 else 2e7
    return 2.5 * kind.launches(op) + kind.macs(op) / macs_per_us + _moved_bytes(op) / kind.bytes_per_us


def _moved_bytes(op: Op) -> int:
    output = op.outputs[0]
    if op.kind == "scatter" and op.in_place and op.base_name != "masked_scatter":
        return 2 * written_elements(op) * output.item_bytes
    return 2 * output.nbytes if op.traits.samples_input or op.base_name == "copy" else touched_bytes(op)
