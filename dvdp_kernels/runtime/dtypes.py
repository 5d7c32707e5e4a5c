"""The dtypes that the kernels take, and those that they compute in."""

import torch

# In the order in which the extensions number them.
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
