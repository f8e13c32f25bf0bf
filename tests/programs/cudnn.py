"""Runs what torch would give to cuDNN on the dry device, and prints each result's device and shape."""

import json

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from dgprecompile.rehearsal.stage import cudnn


def empty(*size):
    return torch.empty(size, dtype=torch.bfloat16, device="cuda")


cudnn.install()
with torch.inference_mode(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    results = [
        functional.conv2d(empty(5, 3, 28, 28), empty(8, 3, 14, 14), empty(8), stride=14),
        functional.conv3d(empty(5, 3, 2, 16, 16), empty(8, 3, 2, 16, 16)),
        functional.scaled_dot_product_attention(empty(1, 4, 9, 64), *[empty(1, 4, 32, 64)] * 2),
    ]
print(json.dumps([[result.device.type, *result.shape] for result in results]))
