"""What the host does to issue each operator of a plain call. The names are append-only, as all features are."""

import numpy as np

from ..graph.gradients import forward_of
from ..graph.graph import Graph, HostWork
from ..graph.kinds import GRADIENT, KINDS, UNKNOWN, forward_kind
from ..graph.op import Op
from ..graph.optimizers import optimizer_of
from .hardware import Floats

_EXTRAS = "allocates conv_bias conv_native conv_nchw conv_groups cudnn_norm matmul_bias cat_inputs recurrent_steps"
_STEP_EXTRAS = "keeps_history backward starts_backward conv_grad_native sgd_tensors adamw_tensors".split()
HOST_FEATURES = (*KINDS, UNKNOWN, *_EXTRAS.split(), *_STEP_EXTRAS, *HostWork._fields)
STEP_FEATURES = (*(kind for kind in KINDS if kind.endswith(GRADIENT)), "optimizer", *_STEP_EXTRAS, "autograd_nodes")
_COLUMN = {name: column for column, name in enumerate(HOST_FEATURES)}


def host_features(graph: Graph, kernels: dict[Op, str]) -> Floats:
    """Return a row for each node, and one for what follows the last. `kernels` has each operator's expected kernel."""
    positions = {op: position for position, op in enumerate(kernels)}
    by_op = np.zeros((len(kernels) + 1, len(HOST_FEATURES)), np.float32)
    for row, (op, kernel) in zip(by_op, kernels.items(), strict=False):
        for name, value in _counts(op, kernel).items():
            row[_COLUMN[name]] = value
    rows = by_op[[*(positions[node.op] for node in graph.nodes), -1]]
    # A graph that was not traced is taken to have a module and a function for each operator.
    known = len(graph.host) == len(rows)
    rows[:, -len(HostWork._fields) :] = graph.host if known else [*[HostWork(1, 1)] * len(graph.nodes), HostWork()]
    if graph.phases:
        backward, optimizer = graph.phases
        rows[:backward, _COLUMN["keeps_history"]] = rows[backward:optimizer, _COLUMN["backward"]] = 1
        rows[backward, _COLUMN["starts_backward"]] = 1
    return rows


def _counts(op: Op, kernel: str) -> dict[str, float]:
    kind = op.kind
    found: dict[str, float] = {kind: 1, "allocates": not op.in_place}
    native = kernel.startswith("at::native")  # PyTorch's own convolutions need no cuDNN plan.
    if kind == "conv":
        found |= {"conv": not native, "conv_native": native, "conv_bias": op.args[2] is not None and not native}
        found["conv_nchw"] = not native and not op.outputs[0].suggests_channels_last
        found["conv_groups"] = op.args[8] if "per-group" in kernel else 0
    elif forward_kind(kind) == "conv":
        found |= {kind: not native, "conv_grad_native": native}
        found["conv_nchw"] = not native and not op.args[0].suggests_channels_last
    elif forward_kind(kind) == "batch_norm":
        source, weight = (forward_of(op) if op.is_gradient else op).args[:2]
        found["cudnn_norm"] = weight is not None and weight.dtype == "float32" and source.dtype != "bfloat16"
    elif kind == "optimizer":
        found[f"{optimizer_of(op)}_tensors"] = len(op.args[1])
    elif kind == "recurrent_grad":
        found["recurrent_steps"] = op.args[0].shape[0] * op.inputs[2].shape[0]
    elif kind == "matmul":
        found["matmul_bias"] = len(op.inputs) > 2
    elif kind == "cat":
        found["cat_inputs"] = len(op.inputs)
    elif kind == "recurrent":
        found["recurrent_steps"] = op.outputs[0].shape[0] * op.outputs[1].shape[0] if len(op.outputs) > 1 else 0
    return found
