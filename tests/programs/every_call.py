"""One call of each family that can be recorded, for each M. Usage: every_call M...

It prints the families that this DeepGEMM rejects on this GPU.
"""

import json
import sys

import deep_gemm as dg
import torch

N, K, GROUPS, HEADS, PAGE = 256, 512, 2, 32, 64


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def floats(*shape):
    return torch.ones(shape, device="cuda")


def counts(value, *shape):
    return torch.full(shape, value, dtype=torch.int32, device="cuda")


def fp8(*shape):
    return zeros(*shape, dtype=torch.float8_e4m3fn)


def tokens(*rows):
    return fp8(*rows, K), floats(*rows, K // 128)


def weights(*groups):
    return fp8(*groups, N, K), floats(*groups, N // 128, K // 128)


def up(m, multiple):
    return -(-m // multiple) * multiple


def accumulating(m):
    out = floats(m, N)
    dg.bf16_gemm_nn(zeros(m, K), zeros(K, N), out, c=out)


def schedule(m):
    return torch.from_dlpack(dg.get_paged_mqa_logits_metadata(counts(PAGE, m, 1), PAGE, dg.get_num_sms()))


def paged_logits(m):
    queries, cache = (fp8(m, 1, HEADS, 128), None), zeros(1, PAGE, 1, 132, dtype=torch.uint8)
    lengths, table = counts(PAGE, m, 1), counts(0, m, 1)
    dg.fp8_fp4_paged_mqa_logits(queries, cache, floats(m, HEADS), lengths, table, schedule(m), PAGE)


def logits(m):
    queries, keys = (fp8(m, HEADS, 128), None), (fp8(256, 128), floats(256))
    dg.fp8_fp4_mqa_logits(queries, keys, floats(m, HEADS), counts(0, m), counts(256, m), max_seqlen_k=256)


def sparse_logits(m):
    """Only Blackwell has these, in the newer builds."""
    if torch.cuda.get_device_capability()[0] != 10 or not hasattr(dg, "fp8_fp4_sparse_mqa_logits"):
        return
    blocks, dtype = counts(0, m, 32), torch.float8_e4m3fn
    queries, keys, gates = (fp8(m, HEADS, 128), counts(0, m, HEADS)), (fp8(256, 128), counts(0, 256)), zeros(m, HEADS)
    metadata = dg.get_sparse_mqa_logits_metadata(counts(0, m), counts(256, m), 256, blocks, dtype, 16)
    dg.fp8_fp4_sparse_mqa_logits(queries, keys, gates, torch.from_dlpack(metadata), 32, 16)
    metadata = dg.get_paged_sparse_mqa_logits_metadata(
        counts(PAGE, m), counts(0, m, 1), counts(0, m), 128, blocks, dtype, 16
    )
    queries, cache = tuple(part[:, None] for part in queries), zeros(1, 128, 1, 132, dtype=torch.uint8)
    dg.fp8_fp4_paged_sparse_mqa_logits(queries, cache, gates, torch.from_dlpack(metadata), 32, 16)


def k_grouped():
    out, ks = floats(GROUPS, N, N), [128] * GROUPS
    operand = zeros(sum(ks), N)
    dg.k_grouped_bf16_gemm_tn_contiguous(operand, operand, out, ks, counts(128, GROUPS), out)


CALLS = {
    "dense": lambda m: dg.fp8_gemm_nt(tokens(m), weights(), zeros(m, N)),
    "accumulating": accumulating,
    "transposed": lambda m: dg.bf16_gemm_tn(zeros(K, up(m, 8)), zeros(K, N), zeros(up(m, 8), N)),
    "transposed view": lambda m: dg.bf16_gemm_nt(zeros(K, up(m, 8)).T, zeros(N, K), zeros(up(m, 8), N)),
    "M compiled in": lambda m: dg.fp8_gemm_nt(tokens(24), weights(), zeros(24, N), compiled_dims="mnk"),
    "heads apart": lambda m: dg.fp8_gemm_nt_skip_head_mid(tokens(m), weights(), zeros(m, N + 64), (128, 64, 128)),
    "contiguous": lambda m: dg.m_grouped_fp8_gemm_nt_contiguous(
        tokens(up(m, 128)), weights(GROUPS), zeros(up(m, 128), N), counts(0, up(m, 128))
    ),
    "psum": lambda m: dg.m_grouped_bf16_gemm_nt_contiguous(
        zeros(up(m, 128), K), zeros(GROUPS, N, K), zeros(up(m, 128), N), counts(m, GROUPS), use_psum_layout=True
    ),
    "masked": lambda m: dg.m_grouped_fp8_fp4_gemm_nt_masked(
        tokens(GROUPS, 256), weights(GROUPS), zeros(GROUPS, 256, N), counts(1, GROUPS), m
    ),
    "K-grouped": lambda m: k_grouped(),
    "einsum": lambda m: dg.einsum("bhd,hdr->bhr", zeros(m, GROUPS, N), zeros(GROUPS, N, K), zeros(m, GROUPS, K)),
    "fp8 einsum": lambda m: dg.fp8_einsum("bhr,hdr->bhd", tokens(m, GROUPS), weights(GROUPS), zeros(m, GROUPS, N)),
    "prenorm": lambda m: dg.tf32_hc_prenorm_gemm(zeros(m, K), floats(24, K), floats(2, m, 24), floats(2, m), 2),
    "logits": logits,
    "paged logits": paged_logits,
    "sparse logits": sparse_logits,
    "scales": lambda m: dg.get_mn_major_tma_aligned_tensor(floats(m + 1, 3)),
}


def main():
    rejected = {}
    for name, call in CALLS.items():
        try:
            for m in sys.argv[1:]:
                call(int(m))
        except (RuntimeError, AttributeError) as error:
            rejected[name] = str(error)[:300]
    torch.cuda.synchronize()
    print(json.dumps(rejected))


if __name__ == "__main__":
    main()
