"""Runs statements on the CPU, and on the dry device with small tensors computed. Prints what each leaves in `x`."""

import json
import random
import sys

import torch

from dgprecompile.rehearsal.stage.values import compute_small_tensors


@torch.library.custom_op("tests::chunks", mutates_args=())
def chunks(lengths: torch.Tensor) -> torch.Tensor:
    """Reads values back, as an engine's attention does inside its operator."""
    return torch.cat([torch.arange(n, device=lengths.device) for n in lengths.flatten().remainder(3).add(1).tolist()])


STEPS = [
    "x.unsqueeze_(0)",
    "x.unsqueeze_(-1)",
    "x.squeeze_()",
    "x.transpose_(0, -1)",
    "x.swapaxes_(0, -1)",
    "x.swapdims_(0, -1)",
    "x.as_strided_([1], [1])",
    "x = x.flatten().clone(); n = len(x); x.resize_(n + 300)[n:] = 5",
    "x.set_(x.flatten() + 1)",
    "x = x.reshape(-1)",
    "x = x.flatten()",
    "x = x.ravel()",
    "x = x.contiguous()",
    "x = torch.stack([x, x + 1]).transpose(0, -1)",
    "x = torch.add(x, 2, out=x.new_empty(0))",
    "x = torch.cumsum(x.flatten(), 0, out=x.new_empty(x.numel()))",
    "x = torch.cat([x.flatten(), x.flatten()], out=x.new_empty(0))",
    "x.mul_(3)",
    "x = x.int().long()",
    "m = x.flatten() % 2 == 0; y = torch.ones(len(m), 2, device=x.device); y[m] *= 2; x = x.flatten() + len(y[m])",
    "x = x.flatten()[:4]; x = torch.repeat_interleave(x, x % 3 + 1)",
    "x = torch.cat(torch.unique(x.flatten(), return_inverse=True))",
    "x = chunks(x.flatten()[:4])",
]


def result(steps, device, inference):
    names = {**globals(), "x": torch.arange(6).view(2, 3).to(device).t()}
    with torch.inference_mode(inference):
        exec("\n".join(steps), names)
        return [list(names["x"].shape), names["x"].tolist()]


compute_small_tensors()
chance = random.Random(int(sys.argv[1]))
cases = [[step] for step in STEPS] + [chance.choices(STEPS, k=4) for _ in range(150)]
ends = [(case, *(result(case, device, mode) for device in ("cpu", "cuda"))) for case in cases for mode in (False, True)]
print(json.dumps({"cases": len(ends), "differ": [case for case, cpu, cuda in ends if cpu != cuda]}))
