"""Whatever bytes come, the archive and PTX readers give the right answer or refuse.

To fuzz them, set FUZZ_EXAMPLES to a large number: the examples are then new ones on each run.
"""

import gzip
import hashlib
import io
import json
import os
import tarfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dgprecompile import InputError
from dgprecompile.cache import archive
from dgprecompile.cache.manifests import Manifest
from dgprecompile.compiler import ptx
from dgprecompile.core.fingerprint import digest
from tests.support import RELEASED

pytestmark = pytest.mark.quick
examples = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzzable = settings(max_examples=examples, derandomize=False) if examples else settings()

PACKED = (RELEASED / "cache.tar.gz").read_bytes()
TAR = gzip.decompress(PACKED)
with tarfile.open(fileobj=io.BytesIO(TAR)) as whole:
    MEMBERS = {member.name: whole.extractfile(member).read() for member in whole}
    HEADERS = [member.offset_data - 512 for member in whole] + [member.offset for member in whole]
INDEX, *_, MANIFEST = MEMBERS

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(["1-9", "normal"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def read(packed):
    return archive.read(io.BytesIO(packed))


def spliced(data, draw, pieces):
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(pieces) + data[at + draw(st.integers(0, 8)) :]
    return data


@fuzzable
@given(st.data(), st.booleans())
def test_a_changed_archive_is_refused_or_still_the_same(data, inside):
    changed = spliced(TAR if inside else PACKED, data.draw, st.binary(max_size=8))
    with suppress(InputError):
        assert read(gzip.compress(changed, 0) if inside else changed) == read(PACKED)


@fuzzable
@given(
    st.sampled_from(HEADERS),
    st.sampled_from([0, 100, 124, 125, 136, 157, 257, 345, 482]),
    st.binary(max_size=12) | st.sampled_from([b"\xff" * 12, b"\x80" + b"\x7f" * 11, b"-1000\0", b"7" * 11]),
    st.sampled_from(b"0125LKSxg"),
)
def test_a_forged_tar_header_is_refused_or_harmless(header, field, value, kind):
    tar = bytearray(TAR)
    tar[header + field : header + field + len(value)] = value
    tar[header + 148 : header + 157] = b" " * 8 + bytes([kind])
    tar[header + 148 : header + 155] = b"%06o\0" % sum(tar[header : header + 512])
    with suppress(InputError):
        assert read(gzip.compress(tar, 0)) == read(PACKED)


@fuzzable
@given(st.data(), st.sampled_from([name for name in MEMBERS if name.endswith(".json") and "meta" not in name]))
def test_any_json_under_right_checksums_is_refused_or_can_be_written_again(data, name):
    body = place = json.loads(MEMBERS[name])
    while True:
        key = data.draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        if not (place[key] and isinstance(place[key], dict | list) and data.draw(st.integers(0, 3))):
            break
        place = place[key]
    place[key] = data.draw(values)
    if name == MANIFEST:
        del body["sha256"]
        body["sha256"] = digest(body)
    members = {**MEMBERS, name: json.dumps(body).encode()}
    if name != INDEX:
        sums = {each: hashlib.sha256(content).hexdigest() for each, content in members.items() if each != INDEX}
        members[INDEX] = json.dumps({"format": 1, "sha256": sums}).encode()
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as tar:
        for each, content in members.items():
            member = tarfile.TarInfo(each)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    try:
        contents = read(gzip.compress(plain.getvalue(), 0))
    except InputError:
        return
    assert read(archive.pack(contents)).entries == contents.entries
    assert contents.manifests[0].fingerprint.differences(read(PACKED).manifests[0].fingerprint) is not None


@pytest.mark.parametrize("field", [{"groups": []}, {"template": "not JSON"}])
def test_a_manifest_with_a_senseless_shape_is_damaged(field):
    body = json.loads(MEMBERS[MANIFEST])
    del body["sha256"]
    body["shapes"][0]["shape"].update(field)
    with pytest.raises(ValueError, match="is damaged"):
        Manifest.from_bytes(json.dumps({**body, "sha256": digest(body)}).encode())


statements = st.lists(st.sampled_from(["ret;", "{ mov.b32 r1, 0; }", "// note", "ld.shared.b8 r1, [smem];"]))


@st.composite
def units(draw):
    """A merged unit's PTX, with its entries in any order, and the module that each kernel should get."""
    names = draw(st.lists(st.from_regex(r"_Z[a-c$]{1,3}", fullmatch=True), min_size=1, max_size=5, unique=True))
    bodies = [f".visible .entry {name}()\n{{\n" + "\n".join(draw(statements)) + "\n}\n" for name in names]
    shared = ".extern .shared .align 8 .b8 smem[];\n"
    head = [f".global .align 8 .u64 dgprecompile_entry_{index} = {name};\n" for index, name in enumerate(names)]
    head += [shared, *(f".visible .entry {name}()\n;\n" for name in names)]
    text = "".join([".version 9.0\n", *draw(st.permutations(head)), *draw(st.permutations(bodies))])
    return text, [".version 9.0\n" + shared * ("smem" in body) + body for body in bodies]


@fuzzable
@given(units())
def test_each_kernel_gets_its_own_entry(unit):
    text, modules = unit
    assert ptx.split(text, len(modules)) == modules
    assert ptx.split(text, len(modules) + 1) is None


@fuzzable
@given(units(), st.data())
def test_cut_off_ptx_never_gives_part_of_a_kernel(unit, data):
    text, modules = unit
    assert ptx.split(text[: data.draw(st.integers(0, len(text)))], len(modules)) in (None, modules)


@fuzzable
@given(units(), st.data())
def test_changed_ptx_is_refused_or_gives_one_entry_each(unit, data):
    text, modules = unit
    pieces = st.text(max_size=4) | st.sampled_from(["{", "}", ";\n", "\n.func f()\n{}\n", "\n.entry _Za()\n{}\n"])
    for module in ptx.split(spliced(text, data.draw, pieces), len(modules)) or ():
        assert sum(line.startswith((".entry ", ".visible .entry ")) for line in module.split("\n")) == 1
        assert "\n.func " not in module


@pytest.mark.parametrize("extra", [".global .u32 counter;\n", ".const .b8 table[1];\n", ".entry cut_off(\n"])
@given(units())
def test_nothing_after_an_entry_is_dropped_unseen(extra, unit):
    text, modules = unit
    assert ptx.split(text + extra, len(modules)) is None
