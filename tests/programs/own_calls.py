"""A program that the planner knows nothing of. Usage: own_calls [--record FILE] [--unplanned] M..."""

import json
import sys
from contextlib import nullcontext

import deep_gemm
import torch
from deep_gemm import fp8_gemm_nt


def fp8(*shape):
    return torch.ones(shape, device="cuda").to(torch.float8_e4m3fn)


def serve(m, k):
    out = torch.zeros(m, 384, dtype=torch.bfloat16, device="cuda")
    columns = torch.ones(k // 128, (m + 3) // 4 * 4, device="cuda").T[:m]
    fp8_gemm_nt((fp8(m, k), columns), (fp8(384, k), torch.ones(3, k // 128, device="cuda")), out, compiled_dims="nk")

    whole = deep_gemm.get_num_sms()
    deep_gemm.set_num_sms(64)
    a, b = (torch.ones(2, rows, 256, dtype=torch.bfloat16, device="cuda") for rows in (64, 128))
    grouped = torch.zeros(2, 64, 128, dtype=torch.bfloat16, device="cuda")
    counts = torch.full((2,), 64, dtype=torch.int32, device="cuda")
    deep_gemm.m_grouped_bf16_gemm_nt_masked(a, b, grouped, masked_m=counts, expected_m=m)
    deep_gemm.set_num_sms(whole)
    return [out.cpu().float().mean().item(), grouped.cpu().float().mean().item()]


def main():
    arguments, recording = sys.argv[1:], nullcontext()
    if arguments[0] == "--record":
        import dgprecompile

        recording, arguments = dgprecompile.record(arguments[1]), arguments[2:]
    k = 768 if "--unplanned" in arguments else 512
    with recording:
        results = [serve(int(m), k) for m in arguments if m.isdigit()]
    print(json.dumps({"results": results, "wrapped": hasattr(fp8_gemm_nt, "__wrapped__")}))


if __name__ == "__main__":
    main()
