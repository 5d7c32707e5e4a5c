"""The fused update on each back end, against torch's AdamW in float64."""

import os
import subprocess
import sys

import pytest
import torch

from dvdp_kernels.ops import adamw
from dvdp_kernels.ops.adamw import ROW, State, Step, reference
from offline_compiler import access_bits, compile_instead_of_launching, resource_usage


def operands(dtype, device, rows=(9, 0, 1)):
    torch.manual_seed(0)
    weights = torch.randn(sum(rows) * ROW, device=device)
    state = State(weights, torch.zeros_like(weights), torch.zeros_like(weights), weights.clone())
    spread = 10 ** torch.linspace(-6, 2, len(weights), device=device)
    parts = (torch.randn_like(weights) * spread).split([count * ROW for count in rows])
    return state, [parts[0].to(dtype), *parts[1:]]


def a_step(device, count=0, betas=(0.9, 0.999), divisor=3.0, skipped=False):
    scalars = (count, divisor, 0.25, skipped)
    tensors = [None if value is None else torch.tensor(value, device=device) for value in scalars]
    lr = torch.tensor(0.01, dtype=torch.float64, device=device) if count % 2 else 0.01
    return Step(lr, betas, 0.1, *tensors)


@pytest.mark.parametrize(
    ("dtype", "betas", "divisor"),
    [
        (torch.float32, (0.9, 0.999), None),
        (torch.bfloat16, (0.9, 0.9999), 3.0),
        (torch.float16, (0.0, 0.0), 1024.0),
    ],
)
def test_equals_torchs_optimiser(update_device, dtype, betas, divisor, monkeypatch):
    monkeypatch.setattr(reference, "_PIECE", 4 * ROW)
    state, gradients = operands(dtype, update_device)
    twin, average = state.weights.double(), state.ema.double()
    optimizer = torch.optim.AdamW([twin], 0.01, betas, weight_decay=0.1)
    for count in range(3):
        gradients = [part.roll(7) for part in gradients]
        whole = torch.cat([part.double() for part in gradients])
        torch.testing.assert_close(adamw.norm(gradients), whole.norm().float())
        twin.grad = whole / (divisor or 1)
        optimizer.step()
        average.lerp_(twin, 0.25)
        step = a_step(update_device, count, betas, divisor)
        adamw.update(state, [part.clone() for part in gradients], step)
    moments = optimizer.state[twin]
    torch.testing.assert_close(state.weights, twin.float(), rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(state.ema, average.float(), rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(state.square, moments["exp_avg_sq"].float(), rtol=1e-5, atol=0)
    assert (state.mean - moments["exp_avg"]).norm() < 1e-6 * moments["exp_avg"].norm()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_skipped_step_changes_nothing(update_device, bad):
    state, gradients = operands(torch.bfloat16, update_device)
    state.ema.neg_()
    gradients[0][-1], before = bad, [buffer.clone() for buffer in state]
    assert not adamw.norm(gradients).isfinite()
    adamw.update(state, gradients, a_step(update_device, divisor=bad, skipped=True))
    assert all(map(torch.equal, state, before))


def test_what_does_not_fit_never_reaches_a_kernel():
    state, (gradient,) = operands(torch.float32, "cpu", (2,))
    for bad in (gradient[1:], gradient[::2], gradient.double(), gradient.to("meta")):
        with pytest.raises(ValueError, match="not a dense buffer"):
            adamw.update(state, [bad], a_step("cpu"))
    with pytest.raises(RuntimeError, match="split"):
        adamw.update(state, [gradient, gradient], a_step("cpu"))


def check_compiled_kernels(capability):
    from dvdp_kernels.ops.adamw import triton as backend

    compiled = compile_instead_of_launching(capability, backend.update_kernel)
    backend.update(*operands(torch.bfloat16, "cpu", (1, 1)), a_step("cpu"))
    assert len(compiled) == 2
    for kernel in compiled:
        assert resource_usage(kernel)[1] == 0
        assert set(access_bits(kernel.asm["ptx"], "st")) == {128}
        assert sum(bits < 128 for bits in access_bits(kernel.asm["ptx"], "ld")) == 6  # the scalars


@pytest.mark.parametrize("capability", [80, 90])
def test_the_triton_kernel_compiles_to_wide_accesses(capability):
    """In a process of its own, since this one may have loaded the kernel for the interpreter."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    assert subprocess.call([sys.executable, __file__, str(capability)], env=environment) == 0


if __name__ == "__main__":
    check_compiled_kernels(int(sys.argv[1]))
