"""`fasterattn tune`, and the file in which it stores its tiles."""

import json
import threading
from pathlib import Path

import pytest
import torch
from gpu.rehearsal import CARD, pretend_gpu, spoil_gradient, tiny

pytest.importorskip("triton")

import triton

from fasterattn import backends
from fasterattn._bench.cases import patterns
from fasterattn._bench.harness.case import OURS
from fasterattn._bench.harness.timers import GpuTimer
from fasterattn.cli import main
from fasterattn.cli.tune import search
from fasterattn.kernels import screen, tuning, tuning_file
from fasterattn.kernels.tuning import Entry, Slot

FORWARD, DECODE = Slot("forward", "16-bit", 64), Slot("decode", "16-bit", 128)
SMALL = Entry(16, 32, 2, 1)
TUNE = ["tune", "--json", "--head-sizes", "64", "--kernels"]


@pytest.fixture(autouse=True)
def tiny_gpu(monkeypatch, tmp_path):
    pretend_gpu(monkeypatch, tmp_path / "cache")
    timed_case = search.timed_case
    monkeypatch.setattr(search, "timed_case", lambda slot: tiny(timed_case(slot)))
    monkeypatch.setattr(search, "_ROUNDS", 1)
    monkeypatch.setattr(screen, "MOST_SCREENED", 12)  # so that a tiny case can keep more


def in_force(slot):
    return tuning.entry(slot.kernel, 2, slot.head_size)


def restart():
    """Forgets what a new process would not know."""
    tuning._tuned.clear()


def time_forward_as(monkeypatch, seconds_of):
    monkeypatch.setattr(GpuTimer, "sampler", lambda *_: lambda: seconds_of(in_force(FORWARD)))


def before_each_forward(monkeypatch, spoil):
    """`spoil` gets the forward entry in force and the kernel's output."""
    kernels = backends.kernels("triton")
    forward = kernels.forward

    def spoiled(*arguments):
        results = forward(*arguments)
        spoil(in_force(FORWARD), results[0])
        return results

    monkeypatch.setattr(kernels, "forward", spoiled)


@pytest.mark.parametrize("kernel", tuning.tables()["sm_90"])
def test_each_row_is_timed_and_checked_on_calls_that_use_it(kernel, monkeypatch):
    slot, used, entry = Slot(kernel, "16-bit", 64), set(), tuning.entry
    monkeypatch.setattr(tuning, "entry", lambda name, *rest: used.add(name) or entry(name, *rest))
    tuning.use_entries({})
    search.timed_case(slot).prepare(torch.device("cpu"), "triton").contenders[OURS]()
    assert kernel in used
    for case in search.checked_cases(slot):
        used.clear()
        tuning.use_entries({})
        case.check_gradients(torch.device("cpu"), "triton")
        # Whether padding takes the plain rows is the plan's choice.
        assert kernel in used or case.options is patterns.key_padding


def test_the_fastest_right_tiles_are_stored_and_used_later(monkeypatch, capsys):
    shipped = tuning.shipped_entry(FORWARD)
    candidates = filter(lambda e: tuning.suits("forward", e), search.neighbours(shipped))
    wrong, broken, right, *_ = candidates
    time_forward_as(monkeypatch, lambda entry: {wrong: 1, broken: 1, right: 2}.get(entry, 4))

    def spoil(entry, output):
        if entry == wrong:
            output.mul_(1.2)
        if entry == broken:
            raise triton.OutOfResources(2, 1, "shared memory")

    before_each_forward(monkeypatch, spoil)
    assert main([*TUNE, "forward", "--tries", "5"]) == 0
    printed = capsys.readouterr()
    [result] = json.loads(printed.out)["results"]
    assert (result["entry"], result["speedup"]) == (list(right), 2)
    assert [each["entry"] for each in result["rejected"]] == [list(wrong), list(broken)]
    assert printed.err.count("[1/1] forward/16-bit/64") == 5
    assert in_force(FORWARD) == right
    restart()
    assert in_force(FORWARD) == tuning.entry("forward", 2, 40) == right
    assert tuning.entry("forward", 2, 65) == tuning.shipped_entry(FORWARD._replace(head_size=128))


def test_tiles_with_a_wrong_gradient_are_not_stored(monkeypatch, capsys):
    spoil_gradient(monkeypatch, "value")
    assert main([*TUNE, "forward", "--tries", "2"]) == 1
    assert "was not tuned: value gradient" in capsys.readouterr().err
    assert not tuning.stored_path().exists() and not tuning.tuned_entries()


def test_decoding_is_tuned_by_graph_replay(capsys):
    assert main(["tune", "--head-sizes=128", "--kernels=decode", "--tries=2"]) == 0
    assert triton.testing.do_bench.call_count == 2
    assert f"Stored 1 of 1 in {tuning.stored_path()}" in capsys.readouterr().out
    assert tuning.tuned_entries() == {DECODE: tuning.shipped_entry(DECODE)}


def test_an_interrupted_run_keeps_what_it_had_and_the_next_goes_on(monkeypatch, capsys):
    tuning.store_entry(DECODE, SMALL)
    checked = []

    def check(slot):
        checked.append(slot.kernel)
        if len(checked) == 2:
            raise KeyboardInterrupt
        return []

    monkeypatch.setattr(search, "checked_cases", check)
    command = [*TUNE, "forward", "general_forward", "--tries=1"]
    assert main(command) == 130
    assert tuning.tuned_entries().keys() == {DECODE, FORWARD}
    restart()
    assert tuning.tuned_entries().keys() == {DECODE, FORWARD}
    assert main(command) == 0
    assert checked[2:] == ["general_forward", "forward"]
    restart()
    assert len(tuning.tuned_entries()) == 3 and in_force(DECODE) == SMALL


def test_a_write_that_fails_leaves_the_file_whole(monkeypatch):
    tuning.store_entry(DECODE, SMALL)

    def fail(_):
        raise OSError("the disk is full")

    monkeypatch.setattr(tuning_file.os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        tuning.store_entry(FORWARD, SMALL)
    restart()
    assert tuning.tuned_entries() == {DECODE: SMALL}


def test_writers_at_once_lose_nothing():
    slots = tuning.slots()[:12]
    threads = [threading.Thread(target=tuning.store_entry, args=(slot, SMALL)) for slot in slots]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    restart()
    assert tuning.tuned_entries() == dict.fromkeys(slots, SMALL)


def test_each_card_and_triton_has_its_own_file(monkeypatch):
    tuning.store_entry(FORWARD, SMALL)
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "_INTERPRETER", tuning.architecture()._replace(card="Other/Card"))
        assert not tuning.tuned_entries()
    assert in_force(FORWARD) == SMALL
    restart()
    monkeypatch.setattr(triton, "__version__", "99.0.0")
    assert not tuning.tuned_entries()


def test_the_cache_folder(monkeypatch, tmp_path):
    name = f"fasterattn/tiles-Pretend-Card-80GB-triton-{triton.__version__}.json".replace("+", "-")
    monkeypatch.delenv("FASTERATTN_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert tuning_file.path_for(CARD) == tmp_path / ".cache" / name
    monkeypatch.setenv("XDG_CACHE_HOME", "/elsewhere")
    assert tuning_file.path_for(CARD) == Path("/elsewhere", name)


def test_tiles_that_an_earlier_release_stored_stay_in_force():
    stored = Path(__file__).parents[1] / "data/tiles-format-1.json"
    tuning.stored_path().parent.mkdir()
    tuning.stored_path().write_bytes(stored.read_bytes())
    restart()
    expected = {FORWARD: (64, 64, 4, 2), tuning.Slot("key_grad", "32-bit", 128): (16, 32, 4, 1)}
    assert tuning.tuned_entries() == expected
    tuning.store_entry(DECODE, SMALL)
    restart()
    assert tuning.tuned_entries() == expected | {DECODE: SMALL}


def changed(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda text: text[:-9], "not JSON"),
        (lambda text: "", "not JSON"),
        (lambda text: "[]", "not a JSON object"),
        (changed(format_version=2), "format_version is 2"),
        (changed(entries=[]), "no table of entries"),
        (changed(entries={"sideways/16-bit/64": SMALL}), "sideways.* does not suit"),
        *(
            (changed(entries={str(FORWARD): numbers}), "forward/16-bit/64.* does not suit")
            for numbers in ([48, 32, 2, 1], [512, 32, 2, 1], [16, 32, 2], [16.0, 32, 2, 1], None)
        ),
    ],
)
def test_a_damaged_file_is_ignored_with_one_warning(spoil, reason):
    tuning.store_entry(FORWARD, SMALL)
    path = tuning.stored_path()
    path.write_text(spoiled := spoil(path.read_text()))
    restart()
    with pytest.warns(UserWarning, match=f"{path.name}.*{reason}") as caught:
        assert in_force(FORWARD) == in_force(FORWARD) == tuning.shipped_entry(FORWARD)
    assert len(caught) == 1
    tuning.store_entry(DECODE, SMALL)
    restart()
    assert tuning.tuned_entries() == {DECODE: SMALL}
    assert path.with_suffix(".ignored").read_text() == spoiled


def test_info_says_which_tiles_are_in_use(monkeypatch, capsys):
    def tiles():
        assert main(["info", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["environment"]["gpu tiles"]

    assert tiles() is None
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: CARD)
    assert tiles().startswith("as shipped for sm_90")
    tuning.store_entry(FORWARD, SMALL)
    assert tiles() == f"1 of {len(tuning.slots())} entries tuned, from {tuning.stored_path()}"
    monkeypatch.setattr(tuning, "architecture", lambda: 1 / 0)
    assert tiles() == "unknown, as Triton cannot start: division by zero"


def test_bad_arguments_get_one_line(tmp_path, capsys):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    for arguments, message in [
        (["--kernels", "backward"], "--kernels takes forward, "),
        (["--widths", "8-bit"], "--widths takes 16-bit, 32-bit; got '8-bit'"),
        (["--head-sizes", "80"], "--head-sizes takes 64, 128, 256; got 80"),
        ([], "cannot store tiles in"),
    ]:
        assert main(["tune", *arguments]) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert message in line
