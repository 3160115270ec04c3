"""`list PATTERN`, `rm --glob` and `prune --older-than`, and the command line as people type it."""

import os
from datetime import datetime, timedelta, timezone

import pytest

from jupyter_gpusnap.cli.main import main
from jupyter_gpusnap.store import manifest

from support.stored import folder_of, put


def put_aged(store, name, days, **fields):
    put(store, name, os.urandom(9999), **{"notebook": "/a.ipynb", **fields})
    path = folder_of(store, name) / "manifest.json"
    created = (datetime.now(timezone.utc) - timedelta(days)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    (path.parent / "new").write_bytes(manifest.edit(path.read_bytes(), created=created))
    (path.parent / "new").replace(path)


def names(store):
    return {snapshot.name for snapshot in store.snapshots()}


def test_prune_by_age_spares_what_is_named_or_last_unless_told_and_always_what_is_pinned(cli, here):
    put_aged(here, "old", 50, reason="exit")
    put_aged(here, "pinned", 45, reason="exit", pinned=True)
    put_aged(here, "named", 40)
    put_aged(here, "recent", 20, reason="exit")
    put_aged(here, "newest", 1, reason="exit")
    put_aged(here, "only", 60, reason="exit", notebook="/b.ipynb")
    for name, days in (("checkpoint", 40), ("last checkpoint", 35)):
        put_aged(here.checkpoints(), name, days, reason="timer")

    for age in ("30", "6M", "off", "soon"):
        refused = cli(here, "prune", "--older-than", age).value
        assert refused["code"] == "bad_request" and "like 30d" in refused["hint"]
    dry = cli(here, "prune", "--older-than", "30", "Days", "--dry_run").value
    assert dry == {"removed": ["old", "checkpoint"], "kept": ["named", "pinned", "only"], "dry_run": True}
    assert cli(here, "prune", "--older-than=1 month").value == {**dry, "dry_run": False}
    cli(here, "prune", "--older-than", "4w", "--all")
    assert names(here) == {"pinned", "recent", "newest"} and not names(here.checkpoints())


def test_prune_names_the_previous_versions_that_go_too(cli, here):
    for name, days in (("a", 50), ("a", 40), ("b", 50), ("b", 1)):
        put_aged(here, name, days)
    for dry_run in (["--dry-run"], []):
        assert cli(here, "prune", "--older-than", "30d", "--all", *dry_run).value["removed"] == ["a", "a~previous"]
    assert names(here) == {"b"} and here.get("b~previous")


def test_patterns(cli, here):
    for name in ("lr-1", "LR-2", "lr-[3]", "lr-4", "other"):
        put(here, name, os.urandom(9999), note="best" * (name == "other"), pinned=name == "lr-4")
    assert [each["name"] for each in cli(here, "list", "lr-?").value] == ["lr-4", "LR-2", "lr-1"]
    assert [(each["name"], each["own_bytes"] > 9999) for each in cli(here, "List", "BEST").value] == [("other", True)]
    assert cli(here, "rm", "--glob", "lr-*", "nothing*").code == 1 and len(names(here)) == 5
    assert (refused := cli(here, "rm", "latest")).code == 1 and "give its own name" in refused.text
    assert cli(here, "rm", "\u2014glob", "lr-[3]").value["removed"] == ["lr-[3]"]
    assert cli(here, "rm", "--glob", "lr-*").value == {"removed": ["lr-1"], "kept": ["lr-4"], "dry_run": False}
    assert names(here) == {"LR-2", "lr-4", "other"}


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("lsit", "Did you mean `list`"),
        ("delete x", "Did you mean `rm`"),
        ("prune --olderthan 3d", "Did you mean `--older-than`"),
        ("show two words", "in quotes"),
        ("SAVE x", "`%gpusnap save` in a cell"),
    ],
)
def test_a_slip_is_answered_with_the_nearest(line, remedy, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert remedy in capsys.readouterr().err
