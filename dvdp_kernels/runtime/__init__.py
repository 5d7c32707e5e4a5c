"""What all ops share: the choice of back end, and what only torch's private APIs can tell or do."""

# ruff: noqa: F401
from .torch_private import (
    PLAIN_TYPES,
    assert_on_device,
    can_clear_cublas_workspaces,
    channels_last,
    clear_cublas_workspaces,
    copy_all,
    has_forward_hooks,
    has_global_hooks,
    has_gradient_hooks,
    is_exporting,
    is_hooked,
    is_observed,
    is_transformed,
    repeatable_conv_transpose,
    stop_workers,
    uncompiled,
)
