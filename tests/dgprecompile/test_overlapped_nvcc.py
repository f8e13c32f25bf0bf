"""A file whose host code and device code compile side by side gives the object that nvcc gives."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from dgprecompile.core.elf import sections
from dgprecompile.jits import overlapped_nvcc
from tests.support import real_nvcc, run

SOURCE = """
#include "factor.h"
static __constant__ float offset = 1;
namespace {
template <typename T> __global__ void scale(T* values) { values[threadIdx.x] = values[threadIdx.x] * FACTOR + offset; }
}
void launch(float* a, double* b) { scale<<<1, 32>>>(a); scale<<<1, 32>>>(b); }
"""


@pytest.fixture
def command(tmp_path):
    """`command(name)` compiles a source to NAME.o and NAME.d, as FlashInfer's ninja file does."""
    (tmp_path / "factor.h").write_text("#define FACTOR 3")
    (tmp_path / "scale.cu").write_text(SOURCE)

    def words(name, *flags):
        dependencies = ["--generate-dependencies-with-compile", "-MF", f"{tmp_path}/{name}.d"]
        flags = ["-gencode=arch=compute_90a,code=sm_90a", "-O3", "--compiler-options=-fPIC", *flags]
        return [str(real_nvcc()), *dependencies, *flags, "-c", f"{tmp_path}/scale.cu", "-o", f"{tmp_path}/{name}.o"]

    return words


def contents(file):
    """Every section but the tables of symbols, which name a temporary file."""
    data = Path(file).read_bytes()
    return {name: data[where] for name, where in sections(data).items() if name not in (".symtab", ".strtab")}


def test_the_object_and_its_dependencies_are_nvccs(command, tmp_path):
    subprocess.run(command("own"), check=True)
    overlapped_nvcc.compile_object(command("ours"))
    own = contents(tmp_path / "own.o")
    assert own[".nv_fatbin"] and own[".text"] and contents(tmp_path / "ours.o") == own
    target, *read = (tmp_path / "ours.d").read_text().split()
    assert target == f"{tmp_path}/ours.o" and f"{tmp_path}/factor.h" in read
    assert read == (tmp_path / "own.d").read_text().split()[1:]


def test_a_file_with_no_strong_symbol_has_one_id_for_host_and_device(command, tmp_path):
    (tmp_path / "scale.cu").write_text(SOURCE.replace("void launch", "__attribute__((used)) inline void launch"))
    overlapped_nvcc.compile_object(command("ours", "--no-compress"))
    ours = contents(tmp_path / "ours.o")
    [kernel] = set(re.findall(rb"\.text\.(_Z\w+scaleIf\w+)", ours[".nv_fatbin"]))
    assert re.search(rb"_cu_[0-9a-f]{8}_\d+", kernel)
    assert any(kernel in data for name, data in ours.items() if name.startswith(".rodata"))  # the host registers it


def test_nvcc_itself_takes_other_steps_and_reports_errors(command, tmp_path):
    words = command("two", "-gencode=arch=compute_80,code=sm_80")
    with pytest.raises(overlapped_nvcc.UnforeseenError):
        overlapped_nvcc.compile_object(words)
    (tmp_path / "factor.h").write_text("#error no factor")
    for each in (words, command("one")):
        done = run(sys.executable, "-I", overlapped_nvcc.__file__, *each)
        assert done.status == 1 and "no factor" in done.err
