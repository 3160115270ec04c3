"""The arithmetic: what checkpoints may cost, and which of them go."""

import dataclasses
import itertools
import random
from datetime import datetime, timedelta, timezone

import pytest

from jupyter_gpusnap.store.manifest import Snapshot
from jupyter_gpusnap.store.retention import thinning
from jupyter_gpusnap.supervisor.budget import Budget, Size
from jupyter_gpusnap.units import GIB

START = datetime(2030, 1, 1, tzinfo=timezone.utc)


def made(seconds, *effect):
    created = (START + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return Snapshot(str(seconds), notebook="/a.ipynb", id=str(seconds), created=created, effect=effect, cells=99)


@pytest.mark.parametrize("pause", [0.2, 2, 7, 90])
def test_a_running_cell_loses_under_two_percent_and_a_costly_kernel_gets_fewer(pause):
    budget = Budget(0)
    budget.captured(pause)
    assert pause / budget.interval() < 0.02 and budget.interval(cell_seconds=86400) <= max(900, 70 * pause)
    cheap = pause <= 2.5
    assert (budget.idle_wait == 1, budget.is_owed(11, 11), budget.why_fewer(0) is None) == (cheap,) * 3
    assert not budget.is_owed(9, 9)
    budget.size = Size(host_bytes=8 * GIB)
    assert budget.pause > pause + 2.5


def test_a_model_on_a_gpu_gets_its_first_checkpoint_after_a_short_rest():
    budget = Budget(0)
    budget.size = Size(host_bytes=GIB * 3 // 4, fast_gpu_bytes=4 * GIB, slow_gpu_bytes=GIB * 3 // 5)
    assert budget.idle_wait < 2
    budget.size = Size(host_bytes=GIB * 3 // 4, fast_gpu_bytes=32 * GIB, slow_gpu_bytes=GIB * 3 // 5)
    assert 4.5 < budget.pause < 5.5 and 10 < budget.idle_wait < 15


def test_a_cell_that_keeps_every_core_busy_also_loses_the_time_that_storing_takes():
    budget = Budget(0)
    budget.captured(1)
    budget.storing = 3
    assert 0.01 < (1 + 3) / budget.interval() < 0.02 and budget.idle_wait == 1


def test_the_disk_is_used_for_a_bounded_share_of_the_time():
    budget, now, busy = Budget(0), 0.0, 0.0
    while now < 36000:
        now += budget.disk_wait(now) + 12
        budget.used_disk(12, now)
        busy += 12
    assert 0.2 < busy / now < 0.26 and "share of the disk" in budget.why_fewer(now)


def test_thinning_keeps_the_recent_and_the_ends_of_branches_and_leaves_no_large_gap():
    choose, kept, seconds = random.Random(0), [made(0, "old.1")], 0
    for number in range(1, 600):
        seconds += choose.randrange(5, 200)
        kept.insert(0, made(seconds, f"run.{number}"))
        now = START + timedelta(seconds=seconds)
        doomed = {each.id for each in thinning.by_age(kept, {kept[0].id}, now)}
        kept = [each for each in kept if each.id not in doomed]
    assert [each.effect for each in kept[:100]] == [(f"run.{599 - back}",) for back in range(100)]
    assert len(kept) < 140 and kept[-1].effect == ("old.1",)
    for later, earlier in itertools.pairwise(int(each.id) for each in kept):
        assert later - earlier <= max(200, (seconds - earlier) / 8)


def test_for_room_the_middles_go_before_the_ends_and_the_last_goes_last():
    first, undone, middle, last = made(1, "a.1"), made(2, "a.2"), made(3, "a.1", "b.1"), made(4, "a.1", "b.2")
    listed = [last, middle, undone, first]
    later = START + timedelta(days=1)
    assert thinning.for_room(listed, {last.id}, later, lambda _: False) == [first, middle, undone, last]
    assert thinning.for_room(listed, {last.id}, later, lambda some: len(some) >= 1) == [first]
    assert thinning.for_room(listed, {last.id}, later, lambda _: True) == []


def test_for_room_what_old_kernels_left_goes_before_the_way_back_of_one_at_work():
    month = 30 * 86400
    old = [dataclasses.replace(made(number, f"{number}.1"), notebook=f"/{number}.ipynb") for number in (2, 1)]
    last, before = made(month, "a.2"), made(month - 9, "a.1")
    heads, now = {each.id for each in (*old, last)}, START + timedelta(seconds=month)
    assert thinning.for_room([last, before, *old], heads, now, lambda _: False) == [*reversed(old), before, last]
