"""A rehearsal skips the layers that repeat an earlier one, and only those."""

import random
import textwrap
from types import SimpleNamespace

import pytest

from dgprecompile.core.stubs import Nothing
from dgprecompile.jits import flashinfer
from dgprecompile.rehearsal.stage.layers import Layers
from dgprecompile.rehearsal.stage.likeness import are_alike

torch = pytest.importorskip("torch")

DEPTH = 12


@pytest.fixture(autouse=True)
def skipping(monkeypatch):
    for stub in Layers().stubs():
        owner, name = stub.target.partition(":")[2].split(".")
        owner = getattr(torch.nn, owner)
        monkeypatch.setattr(owner, name, stub.make(getattr(owner, name)))


def model(body="pass", windows=None, **given):
    """A stack whose layers run `body`. Gives a function that makes a pass, and says which ran and what they asked."""
    ran, asked = [], set()
    source = f"""
def plain(x): asked.add(("plain", len(x)))
def rare(x): asked.add(("rare", len(x)))
class Layer(torch.nn.Module):
    def __init__(self, index, window):
        super().__init__()
        self.layer_id, self.prefix, self.window = index, f"model.layers.{{index}}.mlp", window
        self.weight = torch.nn.Parameter(torch.rand(4))
    def forward(self, x, batch, next_layer_id):
        ran.append(self.layer_id)
        asked.add(("window", self.window, len(x)))
{textwrap.indent(body, " " * 8)}
        return x * self.weight
"""
    exec(compile(source, "engine.py", "exec"), names := {"torch": torch, "ran": ran, "asked": asked, **given})
    layers = torch.nn.ModuleList(names["Layer"](index, (windows or {}).get(index)) for index in range(DEPTH))

    def forward(tokens, direct=False):
        ran.clear(), asked.clear()
        x, batch = torch.zeros(tokens, 4), object()
        for index, layer in enumerate(layers):
            x = (layer.forward if direct else layer)(x, batch, next_layer_id=index + 1)
        return list(ran), set(asked)

    assert forward(3)[0] == list(range(DEPTH))
    forward(3)
    return forward


def test_layers_that_are_alike_cost_once():
    assert model("plain(x)")(7)[0] == [0, 1, DEPTH - 1]


def test_a_layer_that_is_built_differently_runs():
    # The last but one runs too, since a layer may leave work to the next.
    assert model(windows={5: 128})(7)[0] == [0, 1, 5, DEPTH - 2, DEPTH - 1]


def test_a_layer_that_goes_by_its_index_runs():
    ran, asked = model("(rare if self.layer_id % 4 == 3 else plain)(x)")(7)
    assert ("rare", 7) in asked and 3 in ran and 7 not in ran


def test_a_batch_that_leads_to_new_code_runs_every_layer():
    forward = model("if len(x) > 100: (rare if self.layer_id == 6 else plain)(x)")
    assert len(forward(7)[0]) == 3
    assert ("rare", 200) in forward(200)[1] and ("rare", 300) in forward(300)[1]


@pytest.mark.parametrize("seed", range(20))
def test_a_pass_asks_for_all_that_every_layer_would(seed):
    choose = random.Random(seed)
    odd, least = choose.sample(range(DEPTH), choose.randrange(4)), choose.randrange(50)
    windows = {index: choose.choice((64, 128)) for index in choose.sample(range(DEPTH), choose.randrange(5))}
    forward = model(f"if len(x) > {least}: (rare if self.layer_id in {odd} else plain)(x)", windows)
    for tokens in choose.sample(range(1, 100), 12):
        assert forward(tokens)[1] == forward(tokens, direct=True)[1]


def test_the_state_that_a_layer_gives_flashinfers_autotuner_does_not_set_it_apart():
    def choose_one(self, custom_op, runners, tuning_config):
        raise AssertionError

    left = []
    choose = flashinfer._Requests(SimpleNamespace(leave=lambda *what: left.append(what))).fallback(choose_one)
    forward = model("choose(None, 'moe', runners=[self.layer_id], tuning_config=None)", choose=choose)
    assert forward(7)[0] == [0, 1, DEPTH - 1] and "the tactics of moe" in left[0][1]


def test_a_launch_sets_a_layer_apart_by_its_values_and_not_by_its_handles():
    given = {"launch": Nothing(), "handles": [SimpleNamespace(capsule=object()) for _ in range(DEPTH)]}
    assert model("launch(handles[self.layer_id])", **given)(7)[0] == [0, 1, DEPTH - 1]
    assert 5 in model("launch(handles[self.layer_id], self.layer_id == 5)", **given)(7)[0]


def test_an_address_that_a_layer_holds_counts_only_by_its_alignment():
    addresses = {index: (1 << 56) + 512 * index for index in range(DEPTH)}
    assert not are_alike(addresses[1], addresses[2] + 4) and not are_alike(512, 1024)
    assert model("launch(self.window)", addresses, launch=Nothing())(7)[0] == [0, 1, DEPTH - 1]


def test_a_stream_of_its_own_does_not_set_a_layer_apart():
    streams = [torch.Stream(stream_id=index, device_index=0, device_type=1) for index in (1, 2)]
    assert streams[0] != streams[1] and are_alike(*streams)
