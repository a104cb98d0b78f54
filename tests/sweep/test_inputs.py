"""The files and patterns that users bring to a sweep."""

import os
import re
from pathlib import Path

import pytest

from runner.config.plan import Launch
from runner.errors import InvalidInput
from runner.supervisor import inputs
from runner.sweep import model_names
from runner.sweep.known_failures import read_known
from tests.support import plan
from tests.sweep.support import broken, made_up

ZOO = ["resnet18", "resnet34", "resnet50", "vit_tiny", "resnet18.a1", "resnet50.a1", "resnet50.a2"]


@pytest.fixture
def expand(monkeypatch):
    monkeypatch.setattr(model_names, "_known_names", lambda model, launch: ZOO)
    return lambda value: " ".join(model_names.expand(value, {}, Launch()))


@pytest.mark.parametrize(
    ("value", "names"),
    [
        ("resnet*", "resnet18 resnet34 resnet50"),
        ("'resnet[1,5]?',mine", "resnet18 resnet50 mine"),
        ("resnet5*.*", "resnet50.a1 resnet50.a2"),
        ("vit*,*,!*34", "vit_tiny resnet18 resnet50"),
        ("a,b,!b", "a"),
        ("glob(resnet*)", "resnet18 resnet34 resnet50"),
        ("glob([vit*,res*],exclude=[*18,*34])", "vit_tiny resnet50"),
    ],
)
def test_wildcards(expand, value, names):
    assert expand(value) == names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_file_as_any_editor_saves_it(expand, encoding):
    Path("list").write_bytes(
        'vit_tiny \r\n\r\n# légende\r\n"resnet*",\r\n!resnet34 # slow\r\nvit_tiny'.encode(encoding)
    )
    assert expand("@list") == "vit_tiny resnet18 resnet50"


@pytest.mark.parametrize(
    ("value", "content", "message"),
    [
        ("resnte*", b"", "no model matches 'resnte*'. Nearest names: resnet"),
        ("@absent", b"", "cannot read absent"),
        ("@list", b"# nothing\n", "has no jobs"),
        ("@list", b"resnet18\nresnet34 resnet50", "list, line 2"),
        ("@list", b"\xe9\xe9", "neither UTF-8 nor UTF-16"),
    ],
)
def test_names_that_cannot_be_expanded(expand, value, content, message):
    Path("list").write_bytes(content)
    with pytest.raises(InvalidInput, match=re.escape(message)):
        expand(value)


def known(text):
    Path("known.yaml").write_text(text)
    return read_known(Path("known.yaml"))


@pytest.mark.parametrize(
    ("entry", "applies"),
    [
        ("model: ne*", True),
        ("model: timm, mode: [infer, train], seed: 0", True),
        ("optimizer: {fused: true}", True),
        ("model: net, mode: infer", False),
        ("model: net, verdict: error", True),
        ("model: net, verdict: [failed, timeout]", False),
        ("device.absent: '*'", False),
    ],
)
def test_which_failures_an_entry_excuses(entry, applies):
    [found] = known(f"- {{{entry}, reason: why}}")
    assert found.applies_to(broken(config={"optimizer": {"fused": True}})) == applies


def test_an_entry_follows_a_pass_but_excuses_no_interruption():
    [found] = known("- {model: net, verdict: error, reason: why}")
    assert (found.applies_to(made_up()), found.applies_to(broken(verdict="interrupted"))) == (True, False)


@pytest.mark.parametrize("verdict", ["unavailable", "mismatch"])
def test_a_machine_that_cannot_run_the_job_is_excused_only_by_name(verdict):
    usual, named = known(f"- {{model: net, reason: why}}\n- {{model: net, verdict: {verdict}, reason: why}}")
    assert [entry.applies_to(broken(verdict=verdict)) for entry in (usual, named)] == [False, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- model: net", "entry 1 needs a reason"),
        ("- net", "entry 1 needs a reason"),
        ("- reason: why", "would match every job"),
        ("net: why", "must be a list"),
        ("- {model: *net, reason: why}", "may need quotes"),
        ("- {model: net, reason: why, skip: perhaps}", "must be true or false"),
        ("- {model: net, reason: why, verdict: crash}", "Did you mean crashed"),
    ],
)
def test_a_bad_entry_is_named(text, message):
    with pytest.raises(InvalidInput, match=message):
        known(text)


@pytest.mark.parametrize("changed", ["weights.pt", "images/cat/new.png", "code.py"])
def test_a_change_to_a_named_file_the_data_or_the_code_is_noticed(tmp_path, changed):
    Path("images/cat").mkdir(parents=True)
    for name in ("weights.pt", "code.py"):
        Path(name).write_text("old")
    config = plan("model.checkpoint=weights.pt", "data=images", "data.path=images").resolved
    used = inputs.Inputs(config)
    used.add(str(tmp_path / "code.py"))
    used.save(tmp_path)
    assert inputs.unchanged(tmp_path, config)
    Path(changed).write_text("newer")
    inputs._read_digest.cache_clear()  # a resumed sweep is a new process
    assert not inputs.unchanged(tmp_path, config)


@pytest.mark.parametrize(
    "keys",
    [
        "model=hf model.name=saved",
        "model=hf model.name=adapter",
        "data=images data.path=saved",
        "model.args.base=saved",
        "model.args.all=[saved]",
    ],
)
def test_a_file_in_a_folder_that_is_written_again_at_the_same_size_is_noticed(tmp_path, keys):
    def unchanged():
        inputs._read_digest.cache_clear()
        return inputs.unchanged(tmp_path, config)

    Path("saved/.git").mkdir(parents=True)
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text('{"base_model_name_or_path": "saved"}')
    (file := Path("saved/model.safetensors")).write_text("old")
    os.utime(file, (0, 0))
    config = plan(*keys.split(), "model.args.pool=''", "model.args.separator=/").resolved
    inputs.Inputs(config).save(tmp_path)
    Path("saved/.git/index").touch()
    assert unchanged()
    file.write_text("new")
    assert not unchanged()
