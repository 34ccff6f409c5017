"""`fasterattn bench --baseline`, on a clock that the tests set."""

import itertools
import json
import math
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fasterattn._bench.harness import load, race
from fasterattn._bench.harness.runner import Trial
from fasterattn._bench.harness.timers import CpuTimer
from fasterattn.cli import main

TINY = ["bench", "--only=tiny", "--seconds=0"]
FORMAT_1 = Path(__file__).parents[1] / "data/bench-format-1.json"
USUAL = (1.0, 2.0, 5.0)  # milliseconds of fasterattn, sdpa and textbook
SLOW, FAST = (1.25, 2.0, 5.0), (0.8, 2.0, 5.0)
NOISY = "too noisy to tell"
STATUS = {"slower": 1, NOISY: 2}


@pytest.fixture
def clock(monkeypatch):
    """A function that sets the times of each measurement to come. It returns those left over."""
    # Or a first call that a busy machine holds up would be timed by the real clock.
    monkeypatch.setattr(race, "_LONG_CALL_SECONDS", math.inf)
    monkeypatch.setattr(load.Load, "share", lambda _: 0)

    def play(*runs):
        times = itertools.chain(*runs)

        def sampler(*_):
            rounds = next(times)
            rounds = rounds if isinstance(rounds, list) else [rounds]
            return itertools.cycle([each / 1e3 for each in rounds]).__next__

        monkeypatch.setattr(CpuTimer, "sampler", sampler)
        return times

    return play


@pytest.fixture
def saved(clock, tmp_path, capsys):
    clock(USUAL)
    assert main([*TINY, f"--json={tmp_path / 'saved.json'}"]) == 0
    capsys.readouterr()
    return tmp_path / "saved.json"


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def judged(path, capsys, *flags):
    status = main(["bench", "--seconds=0", f"--baseline={path}", "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        ([USUAL], "same"),
        ([(3.0, 6.0, 15.0)], "same"),  # a busy machine
        ([(1.0, 2.0, 1.5)], "same"),  # SDPA is the yardstick
        ([SLOW, SLOW], "slower"),
        ([(0.9, 1.5, 2.5)] * 2, "slower"),  # although its time is shorter
        ([(0.625, 1.0, 2.5)] * 2, NOISY),  # the control moved far more than the ratio
        ([(2.0, 5.0, 9.0)] * 2, NOISY),
        ([([1.25, 1.6, 1.6], 2.0, 5.0)] * 2, NOISY),
        ([([1.0, 1.3, 1.3], 2.0, 5.0)] * 2, NOISY),  # which could hide a slowdown
        ([([2.0, 2.6, 2.6], 2.0, 5.0)] * 2, "slower"),  # beyond any of that noise
        ([([1.0, 1.0, 3.0], [2.0, 9.0, 2.0], 5.0)], "same"),  # slow spells
        ([SLOW, USUAL, USUAL], "same"),
        ([(1.1, 2.0, 5.0), SLOW, SLOW], "slower"),
        ([SLOW, USUAL, FAST], NOISY),
        ([FAST, FAST], "faster"),
    ],
)
def test_the_verdict(runs, verdict, saved, clock, capsys):
    unused = clock(*runs)
    status, report = judged(saved, capsys)
    [change] = report["changes"]
    assert (status, change["verdict"], change["peer"]) == (STATUS.get(verdict, 0), verdict, "sdpa")
    assert change["speedup"] == report["results"][1]["speedup"]
    assert not list(unused)


@pytest.mark.parametrize("slowdown", [1, 1.25])
def test_ten_noisy_runs_agree(slowdown, saved, clock, capsys):
    draw = random.Random(0).uniform
    for _ in range(10):
        pace = draw(0.8, 1.2)
        times = (slowdown, *USUAL[1:])
        clock(*([time * pace * draw(1, 1.08) for time in times] for _ in range(3)))
        assert judged(saved, capsys)[0] == (slowdown > 1)


def test_a_regression_is_printed(saved, clock, capsys):
    clock(SLOW, SLOW)
    before = saved.read_text()
    assert main([*TINY, f"--baseline={saved}"]) == 1
    printed = capsys.readouterr()
    assert all(text in printed.out for text in ("2.00x", "1.60x", "0.80x", "REGRESSION"))
    assert "Regression in tiny call 1,8,1,64 on 32" in printed.err
    assert saved.read_text() == before


@pytest.mark.parametrize("run", ["the baseline", "this run"])
@pytest.mark.parametrize("times", [USUAL, SLOW, FAST])
def test_nothing_is_judged_beside_a_busy_process(run, times, saved, clock, monkeypatch, capsys):
    if run == "this run":
        monkeypatch.setattr(load.Load, "share", lambda _: 0.3)
    else:
        edit(saved, lambda content: content["results"][0].update(load=0.3))
    clock(times, times)
    assert main([*TINY, f"--baseline={saved}"]) == 2
    assert f"{NOISY} (other processes took 30% of the cores in {run})" in capsys.readouterr().err


def test_load_excuses_no_gross_slowdown(saved, clock, monkeypatch, capsys):
    monkeypatch.setattr(load.Load, "share", lambda _: 0.3)
    clock(*[(5.0, 2.0, 5.0)] * 2)
    assert judged(saved, capsys)[0] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("threads", "others", "share"), [(4, 0, 0), (4, 2, 0.5), (2, 2, 0)])
def test_load_is_what_others_take_beyond_the_free_cores(
    threads, others, share, tmp_path, monkeypatch
):
    def passed(seconds):
        ticks = int(seconds * os.sysconf("SC_CLK_TCK") * (2 + others) / 4)
        lines = [f"cpu{n} {ticks} 0 0 {99 * seconds} 0 0 0 0 0 0\n" for n in ("", *range(8))]
        (tmp_path / "stat").write_text("".join(lines))
        clock = SimpleNamespace(perf_counter=lambda: seconds, process_time=lambda: 2 * seconds)
        monkeypatch.setattr(load, "time", clock)

    monkeypatch.setattr(load, "_COUNTS", tmp_path / "stat")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    passed(100)
    measured = load.Load()
    passed(200)
    assert measured.share() == pytest.approx(share, abs=0.001)


def test_a_users_function_is_what_is_judged(clock, tmp_path, capsys):
    flags = "--shape=1,1,16,8", "--backward", "--function=fasterattn:scaled_dot_product_attention"
    clock((1.0, 1.0, 2.0, 5.0))
    assert main(["bench", *flags, "--seconds=0", f"--json={tmp_path / 'f.json'}"]) == 0
    capsys.readouterr()
    clock(*[(1.0, 1.5, 2.0, 5.0)] * 2)
    status, report = judged(tmp_path / "f.json", capsys, *flags)
    assert (status, report["changes"][0]["contender"]) == (1, flags[2].partition("=")[2])
    clock(USUAL)
    assert judged(tmp_path / "f.json", capsys, *flags[:2])[0] == 2


def test_each_row_shows_its_own_speed_up(clock, capsys):
    clock(USUAL)
    assert main(TINY) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if " ms " in line]
    assert [line.partition(" ms ")[2].split()[0] for line in lines] == ["2.00x", "*1.00x", "0.40x"]


def test_no_share_of_a_limit_passes_the_whole(clock, capsys):
    shares = []
    for milliseconds in (1e3, 1e-9):
        clock((milliseconds, 2.0, 5.0))
        assert main([*TINY, "--json"]) == 0
        shares.append(json.loads(capsys.readouterr().out)["results"][0]["ceiling_share"])
    assert 0 < shares[0] < 1 and shares[1] is None


def test_our_own_kernel_is_no_yardstick_for_top_k(clock, tmp_path, capsys):
    flags = ["--shape=1,1,16,8", "--top-k=2", "--backward"]
    clock((1.0, 1.5, 2.0, 5.0))
    assert main(["bench", *flags, "--seconds=0", f"--json={tmp_path / 'k.json'}"]) == 0
    capsys.readouterr()
    clock(*[(1.3, 1.95, 2.0, 5.0)] * 2)
    assert judged(tmp_path / "k.json", capsys, *flags)[0] == 1


def test_a_file_of_the_first_release(clock, capsys):
    records = json.loads(FORMAT_1.read_text())["results"][:3]
    ours, *peers = (record["seconds"] * 1e3 for record in records)
    for slowdown in (1, 1.25):
        clock(*[(ours * slowdown, *peers)] * 2)
        status, report = judged(FORMAT_1, capsys, f"--only={records[0]['case']}")
        assert status == (slowdown > 1)
        assert report["changes"][0]["speedup_before"] == pytest.approx(records[1]["speedup"])


def test_what_else_changed_is_noted(saved, clock, capsys):
    def change(content):
        content["environment"]["threads"] = 99
        content["results"].append(content["results"][0] | {"family": "gone"})

    edit(saved, change)
    clock(USUAL)
    notes = " ".join(judged(saved, capsys)[1]["notes"])
    assert "threads was 99" in notes and "were not run: 1" in notes


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda ours, _: ours.update(device="cuda:0"), "was on cuda"),
        (lambda ours, _: ours.update(dtype="float16"), "was in float16"),
        (lambda _, peers: [p.update(contender=p["contender"] * 2) for p in peers], "no peer"),
    ],
)
def test_a_run_that_could_not_fail_does_not_pass(change, reason, saved, clock, capsys):
    edit(saved, lambda content: change(content["results"][0], content["results"][1:]))
    clock(USUAL)
    assert main([*TINY, "--suite=core", f"--baseline={saved}"]) == 2
    assert f"no case could be judged: {reason}" in capsys.readouterr().err


def test_a_bad_baseline_is_refused_before_any_timing(saved, monkeypatch, capsys):
    monkeypatch.setattr(Trial, "run", pytest.fail)
    good = json.loads(saved.read_text())
    ours = good["results"][0]
    for content, flags, message in [
        (None, [], "cannot be read: No such file"),
        ("", [], "is not JSON"),
        ("[]", [], "no list of results"),
        (good | {"format_version": 2}, [], "format_version 2"),
        (good | {"results": []}, [], "holds no measurements"),
        (good | {"results": [ours | {"seconds": 0}]}, [], "seconds 0, expected a positive"),
        (good | {"results": [ours | {"load": "high"}]}, [], "load 'high', expected a number"),
        (good | {"results": [ours, ours]}, [], "twice"),
        (good | {"results": [ours | {"family": "mine"}]}, [], "give the same flags again"),
        (good, ["--shape=1,1,4,8"], "has no case of this run"),
    ]:
        path = saved.with_name("bad.json")
        if content is not None:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        assert main(["bench", f"--baseline={path}", *flags]) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert "--baseline" in line and message in line


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_saved_by_a_shell(encoding, saved, clock, capsys):
    saved.write_text(saved.read_text(), encoding, newline="\r\n")
    clock(USUAL)
    assert judged(saved, capsys)[0] == 0


@pytest.mark.parametrize(("flags", "rounds"), [([], 10), (["--seconds=0"], 3)])
def test_a_saved_run_has_more_rounds_unless_it_is_given_a_time(flags, rounds, monkeypatch, capsys):
    monkeypatch.setattr(CpuTimer, "seconds", lambda _, work, repeats=1: (work(), 0.9)[1])
    assert main(["bench", "--only=tiny", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["rounds"] == rounds
