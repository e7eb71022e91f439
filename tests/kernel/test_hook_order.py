"""Hooks behave as pluggy's documentation says, and one that fails takes no other with it."""

import sys

import pytest
from toy import Toy, write_words

import graftwork
from graftwork.registry import get_registry


def observer(name, options="", body=None):
    body = body or f"calls.append(({name!r}, event.kind))"
    imports = "import graftwork\nfrom calls import calls\n"
    return f"{imports}@graftwork.hookimpl({options})\ndef graftwork_event(event):\n    {body}\n"


@pytest.fixture
def heard(install, tmp_path):
    """Trains, and gives what the observers have noted at an event of one kind."""
    install("calls", "calls = []")

    def train(kind):
        graftwork.train(Toy, write_words(tmp_path / "words.jsonl"), out=tmp_path / "run", settings=["train.steps=2"])
        return [name for name, noted in sys.modules["calls"].calls if noted == kind]

    return train


AROUND = "calls.append(('before', event.kind)); result = yield; calls.append(('after', event.kind)); return result"


@pytest.mark.parametrize("style", ["wrapper", "hookwrapper"])
def test_tryfirst_trylast_and_wrappers_set_the_order(style, install, heard):
    install("a_first", observer("first", "tryfirst=True"))
    install("b_around", observer("around", f"{style}=True", AROUND))
    install("c_plain", observer("plain"))
    install("d_last", observer("last", "trylast=True"))
    assert heard("started") == ["before", "first", "plain", "last", "after"]


@pytest.mark.parametrize(
    ("options", "body"),
    [
        ("tryfirst=True", "1 / 0"),
        ("wrapper=True", "1 / 0; yield"),
        ("wrapper=True", "yield; 1 / 0"),
        ("wrapper=True", "return; yield"),
        ("wrapper=True", "yield; yield"),
        ("hookwrapper=True", "yield; 1 / 0"),
    ],
)
def test_a_failing_observer_is_named_once_and_the_others_hear_everything(options, body, install, heard, capsys):
    install("broken", observer("broken", options, body))
    install("sound", observer("sound"))
    assert heard("stepped") == ["sound", "sound"]
    assert capsys.readouterr().err.count("The observer of broken-plugin failed") == 1


def wrapper(body):
    return f"import graftwork\n@graftwork.hookimpl(wrapper=True)\ndef graftwork_schedules():\n    {body}\n"


def test_a_wrapper_changes_what_is_offered(install):
    added = "graftwork.Component('mine', 'Mine', 'graftwork:Schedule')"
    install("edits", wrapper(f"return [[c for c in each if c.name != 'cosine'] for each in (yield)] + [[{added}]]"))
    offers = {offer.component.name: offer.plugin.distribution for offer in get_registry().of_kind("schedule")}
    assert (offers["mine"], offers["linear"], "cosine" in offers) == ("edits-plugin", "graftwork", False)


@pytest.mark.parametrize("body", ["yield", "yield; 1 / 0", "1 / 0; yield", "yield; return [['cosine']]"])
def test_a_broken_wrapper_is_blamed_and_hides_nothing(body, install):
    install("broken", wrapper(body))
    install("sound", wrapper("return (yield)"))
    registry = get_registry()
    assert [plugin.name for plugin in registry.plugins if plugin.problems] == ["broken"]
    assert registry.find("schedule", "cosine").plugin.distribution == "graftwork"
