"""The parts that need no server."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenside.core.address import Address
from tokenside.core.cpus import usable_cpus
from tokenside.core.engine_match import RenderFingerprint, differences, same_version
from tokenside.core.errors import RequestError
from tokenside.core.json_text import read_object
from tokenside.core.limits import check_json_values
from tokenside.core.network import is_public
from tokenside.core.packed_ids import PackedIds, pack
from tokenside.core.settings import Limits
from tokenside.sidecar.ipc.channel import Channel, shared_memory
from tokenside.sidecar.ipc.frames import Cancel, ToWorker

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@given(values, st.booleans())
def test_json_is_read_as_python_reads_it(value, escaped):
    text = json.dumps({"value": value}, ensure_ascii=escaped).encode()
    assert repr(read_object(text, "body", Limits())) == repr(json.loads(text))


@given(
    st.from_regex(r"-?(0|[1-9][0-9]{0,25})(\.[0-9]{1,25})?([eE][-+]?[0-9]{1,3})?", fullmatch=True)
)
def test_numbers_are_read_as_python_reads_them(number):
    text = f'{{"n": {number}}}'
    assert repr(read_object(text, "body", Limits())) == repr(json.loads(text))


@pytest.mark.parametrize("depth", [4, 5, 6, 100_000])
def test_the_depth_limit(depth):
    text = '{"a":' + "[" * (depth - 1) + "1" + "]" * (depth - 1) + "}"
    if depth <= 5:
        assert read_object(text, "body", Limits(max_json_depth=5))
    else:
        with pytest.raises(RequestError, match="--max-json-depth"):
            read_object(text, "body", Limits(max_json_depth=5))


@given(values, st.integers(0, 12))
def test_values_are_counted_outside_strings_wherever_the_text_is_cut(value, shift):
    def count(one):
        inner = one.values() if isinstance(one, dict) else one if isinstance(one, list) else None
        return 0 if inner is None else max(len(inner), 1) + sum(map(count, inner))

    document = ["x" * (2**20 - 2 - shift) + '\\\\",[{\\', value]
    text = json.dumps(document).encode()
    check_json_values([text], Limits(max_json_values=count(document) + 1))
    with pytest.raises(RequestError, match="--max-json-values"):
        check_json_values([text], Limits(max_json_values=count(document) - 1))


@given(st.lists(st.integers(0, 2**32 - 1), min_size=1), st.slices(8))
def test_packed_ids_read_like_a_list(ids, part):
    packed = PackedIds(pack(ids))
    assert (packed, packed[part], packed[-1]) == (ids, ids[part], ids[-1])
    assert (list(reversed(packed)), packed.index(ids[-1])) == (ids[::-1], ids.index(ids[-1]))


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"]
)
def test_public_addresses(address):
    assert is_public(address)


@pytest.mark.parametrize(
    "address",
    """127.0.0.1 127.8.8.8 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 0.0.0.0
    224.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fc00::1 fec0::1 ff02::1 ::ffff:10.0.0.1
    ::127.0.0.1 64:ff9b::a00:1 2002:7f00:1:: 2130706433 0x7f.1 127.1 010.0.0.1 localhost""".split(),  # noqa: SIM905
)
def test_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize("text", ["127.0.0.1:80", "[::1]:0", "example:50051", "unix:/run/a.sock"])
def test_addresses_read_back(text):
    assert str(Address.parse(text)) == text


@pytest.mark.parametrize("text", ["80", "host", "host:65536", "host:-1", "unix:", "http://host:80"])
def test_bad_addresses(text):
    with pytest.raises(ValueError, match="HOST:PORT"):
        Address.parse(text)


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "400000 100000"}, 1),
        (
            "5:memory:/a\n4:cpu,cpuacct:/not/mounted",
            {"cpu,cpuacct/cpu.cfs_quota_us": "150000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cpus_follow_the_cgroup_quota_on_a_large_host(tmp_path, monkeypatch, groups, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    tree = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": v for name, v in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == cpus


@given(st.lists(st.sampled_from([0, 1, 70_000, 5 << 20]), max_size=4), st.integers(50_000, 6 << 20))
def test_frames_survive_any_cutting(sizes, step):
    class Wire(bytearray):
        def is_closing(self):
            return False

        def writelines(self, parts):
            self.extend(b"".join(parts))

    wire, received = Wire(), []
    channel = Channel(
        ToWorker, shared_memory(), lambda head, body: received.append((head.id, body)), None
    )
    channel.transport = wire
    sent = [(number, bytes([number]) * size) for number, size in enumerate(sizes)]
    for number, body in sent:
        channel.send(Cancel(number), body, may_share=number == 0)
    while wire:
        buffer = channel.get_buffer(-1)
        size = min(step, len(buffer), len(wire))
        buffer[:size] = wire[:size]
        del wire[:size]
        channel.buffer_updated(size)
    assert received == sent


def test_a_builds_tag_is_no_difference_between_engines():
    def fingerprint(version, library="0.23.3"):
        return RenderFingerprint(f"rf1:ab:vllm-py/{version};tokenizer=tokenizers/{library}")

    assert same_version("0.36.0", "0.36.0+cu129")
    assert not same_version("0.36.0", "0.36.1")
    assert differences(fingerprint("0.36.0"), fingerprint("0.36.0+cpu")) == []
    (finding,) = differences(fingerprint("0.36.0"), fingerprint("0.36.0", "0.24.0"))
    assert finding.endswith("tokenizers/0.24.0 there")
