from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgprecompile import BakeError, plan
from dgprecompile.compiler import ptx, units
from dgprecompile.compiler.batch import batch_key, merged_template
from dgprecompile.compiler.builder import Builder
from dgprecompile.compiler.head_start import likely_batches
from dgprecompile.core import elf, gpus
from dgprecompile.core.kernels import Kernel
from dgprecompile.discovery.driver import discover
from dgprecompile.engines import find_stack
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.resources import default_jobs
from tests.support import fake_nvcc, jit, real_nvcc


def kernels_of(gpu, shapes, max_m):
    made, kernels = plan(shapes=shapes, gpu=gpu, max_m=max_m), []
    with ChildProcesses() as children:
        discover(children, find_stack("sglang", made.gpu), made.requests, 1, kernels.append)
    return sorted(kernels, key=lambda kernel: kernel.source)


def build(kernels, nvcc=None, jobs=2, batch=True):
    cubins, nvcc = {}, nvcc or real_nvcc()
    with (
        ChildProcesses() as children,
        Builder(children, nvcc, lambda k, cubin: cubins.update({k.entry: cubin}), jobs, batch) as builder,
    ):
        for kernel in kernels:
            builder.add(kernel)
    return cubins, builder


def what_runs(cubin):
    """Instructions, and the sections that give registers, parameters and constants; not symbols' names."""
    kept = (".text.", ".nv.constant0.")
    sections = {name: cubin[where] for name, where in elf.sections(cubin).items() if name.startswith(kept)}
    return sections, {
        name: where.stop - where.start for name, where in elf.sections(cubin).items() if ".nv.info" in name
    }


@pytest.mark.stack
@pytest.mark.parametrize("gpu", ["h200", "b200"])
def test_batched_machine_code_is_nvccs_own(gpu):
    products = ["normal:512x1024", "contiguous:512x1024x2", "masked:512x1024x2"]
    others = [
        "bf16_masked:256x512x2",
        "prenorm:24x512",
        "logits:64x128",
        "paged_logits:32x128",
        "paged_metadata:32x128",
    ]
    families = {}
    for kernel in kernels_of(gpu, products + others, 128):
        family = families.setdefault(kernel.entry.split(".")[-2], [])
        if batch_key(kernel) and len(family) < (2 if merged_template(kernel) else 1):
            family.append(kernel)
    kernels = [kernel for family in families.values() for kernel in family]
    guesses = likely_batches(find_stack("sglang", gpus.parse(gpu)))
    assert set(guesses) <= set(map(batch_key, kernels)), "the head start is wasted"
    (batched, builder), (own, _) = build(kernels), build(kernels, batch=False)
    assert len(builder.batched) == len(kernels) >= 7
    assert bool(builder.merged) == (gpu == "h200" or jit() == "new")
    assert {entry: what_runs(cubin) for entry, cubin in batched.items()} == {e: what_runs(c) for e, c in own.items()}


@pytest.fixture(scope="module")
def products():
    return [kernel for kernel in kernels_of("h200", ["normal:256x512"], 64) if merged_template(kernel)]


def test_cubins_do_not_depend_on_how_kernels_were_grouped(products):
    (together, builder), (apart, _) = build(products, jobs=1), build(products, jobs=len(products))
    assert len(builder.merged) == len(products) > 1
    assert together == apart


def test_a_bad_kernel_in_a_unit_is_found_by_halves(products):
    bad = replace(products[0], entry="bad." + "0" * 32, source=products[0].source.replace(b"GemmType::", b"Nothing::"))
    with pytest.raises(BakeError, match=r"(?s)nvcc failed on bad\.0.*error"):
        build([bad, *products], jobs=1)


@pytest.mark.parametrize(
    "change",
    [
        "$a#$ polish kernel.cubin",
        's|^#. "$CICC_PATH/cicc"|#$ /no/such/cicc|',
        "s| -E | -E -Dfloat=@ |",
        # gcc fails, and yet prints all the headers.
        "s| -E | -E -Werror -DTWICE=1 -DTWICE=2 |",
    ],
)
def test_an_nvcc_that_cannot_be_batched_compiles_singly(change, products, tmp_path):
    nvcc = fake_nvcc(tmp_path, f""""$real" "$@" 2>&1 | sed '{change}'""")["DG_JIT_NVCC_COMPILER"]
    cubins, builder = build(products[:1], str(nvcc))
    assert (len(cubins), builder.batched) == (1, set())


def test_flags_that_nvcc_takes_from_its_environment_reach_a_batch(products, monkeypatch):
    plain, _ = build(products[:1])
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-Xptxas -O1")
    (batched, builder), (own, _) = build(products[:1]), build(products[:1], batch=False)
    (entry,) = builder.batched
    assert what_runs(batched[entry]) == what_runs(own[entry]) != what_runs(plain[entry])


def test_what_the_preprocessor_would_change_is_not_batched(products):
    kernel = products[0]
    assert batch_key(kernel) is not None
    assert batch_key(replace(kernel, source=kernel.source + b"#define X 1\n")) is None
    assert batch_key(replace(kernel, arguments=(*kernel.arguments, "-lineinfo"))) is None


def tile(number, columns):
    source = b"&sm90_fp8_gemm_1d2d_impl<K, 0, 0, 0, %d, 128, %d, 128>" % (number, columns)
    return Kernel(str(number), source, (), None)


@given(st.lists(st.sampled_from([16, 96, 128, 160, 192]), max_size=80), st.integers(1, 40))
@pytest.mark.quick
def test_every_kernel_is_dealt_once_and_every_core_gets_a_unit(widths, jobs):
    kernels = [tile(*pair) for pair in enumerate(widths)]
    dealt = units.deal(kernels, jobs)
    assert sorted(kernel.entry for unit in dealt for kernel in unit) == sorted(kernel.entry for kernel in kernels)
    assert len(dealt) >= min(jobs, len(kernels))
    assert all(1 <= len(unit) <= units.MOST_IN_A_UNIT for unit in dealt)


@pytest.mark.quick
def test_a_slow_kernel_does_not_wait_for_quick_ones():
    slow, *quick = (tile(*pair) for pair in enumerate([160, *[32] * 12]))
    assert [slow] in units.deal([*quick, slow], 3)


@pytest.mark.stack
def test_the_tile_is_read_from_deep_gemms_source(products):
    assert {units.work(kernel) for kernel in products} == {units.work(tile(0, 16))} != {units.work(tile(0, 0))}


MERGED = """.version 9.0
.entry b()
;
.global .align 8 .u64 dgprecompile_entry_0 = b;
.global .align 8 .u64 dgprecompile_entry_1 = a;
.extern .shared .align 8 .b8 only_in_a[];
.entry a()
{ only_in_a; }
.visible .entry b()
{ ret; }
"""


@pytest.mark.quick
def test_entries_are_matched_by_name_not_order():
    assert ptx.split(MERGED, 2) == [
        ".version 9.0\n.visible .entry b()\n{ ret; }\n",
        ".version 9.0\n.extern .shared .align 8 .b8 only_in_a[];\n.entry a()\n{ only_in_a; }\n",
    ]


@pytest.mark.parametrize(
    "text",
    [
        MERGED + ".func f()\n{ ret; }\n",
        ".global .b8 $str[2] = {0, 0};\n" + MERGED,
        MERGED.replace("= a;", "= c;"),
        MERGED[:-4],
    ],
)
@pytest.mark.quick
def test_unforeseen_ptx_is_not_split(text):
    assert ptx.split(text, 2) is None


@pytest.mark.parametrize(
    ("files", "jobs"),
    [
        ({}, 64),
        ({"pod/job/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ({"memory.max": 4 << 30, "memory.stat": f"anon {1 << 30}\nfile {2 << 30}"}, 3),
        ({"memory/memory.limit_in_bytes": 1 << 29}, 1),
        ({"memory.max": "max", "memory.high": 4 << 30}, 5),
        (
            {
                "memory/memory.limit_in_bytes": 100 << 30,
                "memory/memory.stat": f"rss 0\nshmem {50 << 30}\ntotal_rss 0\ntotal_shmem {50 << 30}",
            },
            64,
        ),
    ],
)
@pytest.mark.quick
def test_jobs_follow_the_containers_limits(files, jobs, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 1 << 40}))
    for name, value in {**files, "self": "0::/pod/job\n1:cpu,cpuacct:/x\n2:memory:/x"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(value))
    assert default_jobs(tmp_path, tmp_path / "self") == jobs
