"""What rests on torch's private APIs, with them and without."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from dvdp_kernels import runtime

WITHOUT_THEM = """
import sys, torch, torch._dynamo
from torch._C._dynamo import guards

PRIVATE = {
    torch._C: "_len_torch_dispatch_stack _are_functorch_transforms_active "
    "_AutoDispatchBelowAutograd _is_tracing",
    torch._C._functorch: "is_legacy_batchedtensor",
    guards: "_empty_strided_cpu",
    torch: "_foreach_copy_ _foreach_add_ _assert_async _convolution",
    torch.compiler: "_is_exporting_flag",
}
gone = {(home, name): getattr(home, name) for home in PRIVATE for name in PRIVATE[home].split()}
for home, name in gone if sys.argv[2] == "without" else ():
    delattr(home, name)
import dvdp_kernels as dk
from dvdp_kernels import runtime
for (home, name), value in gone.items():
    if home not in (torch, guards):  # torch itself needs these.
        setattr(home, name, value)

def ops(x):
    y = dk.q_sample(x, 0, (0.5, 2.0), (1.0, 0.5), key=dk.noise_key(0))[0]
    return dk.group_norm(dk.downsample(y), 2, silu=True)

torch.manual_seed(0)
x, results = torch.randn(2, 16, 4, 4).to(memory_format=torch.channels_last).requires_grad_(), []
norm, conv = dk.nn.GroupNorm(2, 16), dk.nn.Conv2d(16, 16, 3, padding=1)
for backend in ("reference", "cpu"):
    with dk.use_backend(backend):
        y = conv(norm(ops(x), silu=True))
        results += [y, *torch.autograd.grad(y, x, torch.randn(2, *y.shape), is_grads_batched=True)]
        results += torch.func.jvp(ops, (x.detach(),), (torch.randn(x.shape),))
results += [torch.zeros(3), runtime.repeatable_conv_transpose(x, torch.randn(16, 2, 4, 4))]
for add in (False, True):
    runtime.copy_all([results[-2]], [torch.randn(3)], add=add)
try:
    runtime.assert_on_device(torch.tensor(False), "refused")
except RuntimeError:
    torch.save(results, sys.argv[1])
"""


def test_missing_ones_change_no_result(tmp_path):
    for case in ("with", "without"):
        subprocess.run([sys.executable, "-c", WITHOUT_THEM, tmp_path / case, case], check=True)
    found, expected = (torch.load(tmp_path / case) for case in ("without", "with"))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_hook_of_a_module_is_seen(kind):
    layer = nn.Identity()
    with getattr(layer, f"register_{kind}_hook")(print):
        assert runtime.is_hooked(layer)
        assert runtime.has_forward_hooks(layer) == kind.startswith("forward")
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert runtime.has_global_hooks()
    assert not runtime.is_hooked(layer)
    assert not runtime.has_global_hooks()
    del layer._forward_hooks
    assert runtime.is_hooked(layer)


@pytest.mark.parametrize("kind", ["hook", "post_accumulate_grad_hook"])
def test_every_hook_of_a_tensor_is_seen(kind):
    weight = torch.zeros(1, requires_grad=True)
    assert not runtime.has_gradient_hooks(weight)
    getattr(weight, f"register_{kind}")(print)
    assert runtime.has_gradient_hooks(weight)


def test_a_compiler_follows_the_questions():
    layer, x = nn.Identity(), torch.ones(1)

    def ask(x):
        return x + runtime.is_hooked(layer) + runtime.has_global_hooks() + runtime.is_exporting()

    assert torch.compile(ask, backend="eager", fullgraph=True)(x) == 1
    assert runtime.uncompiled(torch.compile(layer)) is runtime.uncompiled(layer) is layer
