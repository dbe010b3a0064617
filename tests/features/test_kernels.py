"""Reading a library's route of helpers from the kernels that it launched."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewave.features.kernels import Kernel, choice_name, infer_kernel, kernel_constants, route_name

MAIN = "sm90_xmma_fprop_implicit_gemm_f16f16_f16f32_f32_nhwckrsc_nhwc_tilesize128x64x64"
HELPERS = {
    "memset": "memset",
    "pad": "void nhwcAddPaddingKernel<__half, __half, float, true, (cudnnKernelDataType_t)0>(int, int)",
    "slice": "void nhwcSliceCKernel<__half, __half, float, true, (cudnnKernelDataType_t)0>(int, int)",
    "to_nchw": "void cudnn::engines_precompiled::nhwcToNchwKernel<__half, __half, float, true, false>(int)",
    "to_nhwc": "void cudnn::engines_precompiled::nchwToNhwcKernel<__half, __half, float, false, true>(int)",
    "transform": "void tensorTransformGeneric<__half, __half, float, true, false, false>(int)",
}


def launch(name, count=1):
    return {"name": name, "launches": count}


def test_a_route_lists_its_steps_by_name_and_each_at_most_twice():
    launches = [launch(HELPERS["to_nhwc"]), launch(HELPERS["to_nhwc"], 5), launch(MAIN), launch(HELPERS["pad"])]
    assert route_name(launches) == "pad to_nhwc to_nhwc"


@pytest.mark.parametrize(
    "name",
    [
        MAIN,
        "void at::native::elementwise_kernel<128, 4>(int)",  # PyTorch's, not the library's.
        "void cutlass::Kernel<cutlass::epilogue::threadblock::Epilogue>(int)",  # Only an argument.
    ],
)
def test_other_kernels_are_no_steps(name):
    assert route_name([launch(name)]) == ""


@given(steps=st.lists(st.tuples(st.sampled_from(list(HELPERS)), st.integers(1, 4))), data=st.data())
def test_helpers_in_any_order_decide_the_route_and_leave_the_choice(h200, steps, data):
    launches = data.draw(st.permutations([launch(MAIN), *(launch(HELPERS[step], count) for step, count in steps)]))
    expected = {step: min(2, sum(count for name, count in steps if name == step)) for step in HELPERS}
    route = route_name(launches)
    assert route.split() == [step for step in sorted(HELPERS) for _ in range(expected[step])]
    assert choice_name(launches) == choice_name([launch(MAIN)])
    constants = kernel_constants([Kernel("gemm", route=route)], h200)
    assert {step: constants[f"kernel_{step}"].item() for step in HELPERS} == expected


def mangled(tile, element):
    """As the profiler gives it: cut off, and so beyond demangling."""
    return (
        "_ZN17cutlass__5x_cudnn6KernelINS_4conv6kernel23ImplicitGemmConvolutionINS1_11threadblock22ImplicitGemm"
        "MultistageINS_4gemm9GemmShapeILi{}ELi{}ELi{}EEENS4_52Conv2dWgradOutputGradientTileAccessIteratorOptimized"
        "INS_11MatrixShapeILi128ELi32EEENS_{}ENS_9transform29PitchLinearWarpRakedThreadMap"
    ).format(*tile, element)


@given(st.tuples(*[st.sampled_from([16, 32, 64, 128, 256])] * 3))
def test_a_mangled_cutlass_name_keeps_its_tile_and_loses_its_16_bit_type(tile):
    half, bfloat, full = (
        choice_name([launch(mangled(tile, own))]) for own in ("6half_t", "10bfloat16_t", "10tfloat32_t")
    )
    assert full == "cutlass_Conv2dWgrad_Optimized_{}x{}x{}".format(*tile) and half == bfloat == f"{full}_h"
    sizes = {name: np.array([size]) for name, size in {"gemm_batch": 1, "m": 256, "m_per_image": 256, "n": 256}.items()}
    kernel = infer_kernel(half, {"threads": 128, "registers": 64, "shared_bytes": 0}, sizes, np.array([4]))
    assert (kernel.tile_m, kernel.tile_n, kernel.tile_k) == tile


def test_an_unknown_mangled_name_is_kept():
    assert choice_name([launch("_ZN5other6KernelEv")]) == "_ZN5other6KernelEv"


def test_the_helpers_of_gradients_are_not_taken_for_the_main_kernel():
    name = choice_name([launch(MAIN)])
    for helper in ("cudnn::fusion::compute_dot_do_o<true>", "pytorch_flash::flash_bwd_dot_do_o_kernel<true>"):
        assert choice_name([launch(f"void {helper}(int)"), launch(MAIN)]) == name
    summed = launch("void cudnn::cnn::reduce_wgrad_nchw_helper<float, __half>(void*, void const*, float, int, int)")
    assert choice_name([launch(MAIN), summed]) == f"{name} per-image"
