from symm_guard.tables import Row, Table


def table_for(time_us=5.5, **changes):
    key = {
        "collective": "allreduce",
        "gpu": "NVIDIA H200 (132 SMs)",
        "ranks": 8,
        "nodes": 1,
        "dtype": "bfloat16",
        "shared_gpu": [],
        "candidates": ["plain", "packet/14x512"],
        "versions": {"driver": "580.65.06", "nccl": "2.28.9", "mscclpp": "0.9.0"},
    }
    return Table(key | changes, (Row(512, "packet/14x512", time_us, 11.0), Row(1024, "plain", 12.0, 12.0)))
