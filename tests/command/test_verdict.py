import math

import pytest

from fasterattn._bench.models.report import Report, Result
from fasterattn.cli.compare.verdict import verdict

STEADY = (1.0, 1.0, 1.0)


def judged(own, dense, sparse=None, error=0.0, **fields):
    def row(top_k, rounds, *quality):
        return Result("", top_k, min(rounds), *quality, rounds, min(own) / min(rounds))

    rows = [row(None, own, 0.0, 1.0, 20.0), row(None, dense, error, 1.0, 20.0)]
    rows += [row(64, sparse, 3.0, 0.75, 31.0)] if sparse else []
    return verdict(
        Report("m", "decoder", "cpu", 9, 9, "logit", 10.0, "", rows, choices=8, **fields)
    )


@pytest.mark.parametrize(
    "own, dense, outcome, words",
    [
        (STEADY, (0.8, 0.81, 0.82), "faster", "yes, fasterattn makes this 1.25x as fast."),
        (STEADY, (1.25, 1.25, 1.3), "slower", "slower (0.80x)"),
        (STEADY, (0.97, 0.97, 0.97), "same", "1.03x is within the noise of 5%."),
        (STEADY, (1.03, 1.03, 1.03), "same", "no real gain: 0.97x"),
        (STEADY, (0.8, 0.9, 1.1), "same", "within the noise of 38%, which is wide"),
        ((1.0, 1.1, 1.3), (0.8, 0.8, 0.8), "same", "within the noise of 30%"),
        ((1.0,) * 7 + (9.0,), (0.8,) * 8, "faster", "1.25x"),
        ((1.0,), (0.5,), "unknown", "one round gave 2.00x"),
    ],
)
def test_a_change_counts_only_beyond_the_noise(own, dense, outcome, words):
    found = judged(own, dense)
    assert found.outcome == outcome and words in found.text


def test_a_gain_beyond_the_best_possible_is_doubted():
    assert "measure again" in judged(STEADY, (0.5,) * 3, best_speedup=1.2).text
    assert "measure again" not in judged(STEADY, (0.5,) * 3, best_speedup=2.5).text


def test_other_results_are_no_plain_yes():
    assert judged(STEADY, (0.5,) * 3, error=math.nan).outcome == "unknown"
    assert "differ by up to 0.1" in judged(STEADY, (0.5,) * 3, error=0.1).text
    assert "differ" not in judged(STEADY, (0.5,) * 3, error=0.1, dtype="bfloat16").text


def test_top_k_comes_with_its_cost():
    text = judged(STEADY, STEADY, (0.5,) * 3).text
    assert "k=64 gives 2.00x, with 2 of 8 first choices changed and perplexity 31.00" in text
    assert "cost in quality" in judged(STEADY, STEADY, (0.5,) * 3, synthetic=True).text


@pytest.mark.parametrize("dense, sparse", [(0.5, 0.49), (2.0, 1.0)])
def test_top_k_must_beat_both_dense_times(dense, sparse):
    assert "top-k adds no real gain" in judged(STEADY, (dense,) * 3, (sparse,) * 3).text


def test_rounding_and_top_k_each_get_their_word():
    def row(seconds, top_k=None, **fields):
        rounds = (seconds,) * 3
        return Result("", top_k, seconds, 0.1, 0.99, 20.0, rounds, 1 / seconds, **fields)

    rows = [row(1), row(1), row(0.9, precision="high"), row(0.8, precision="low"), row(1, 64)]
    text = verdict(Report("m", "decoder", "cpu", 9, 9, "logit", 1e4, "", rows, choices=100)).text
    assert 'precision="low" gives 1.25x, with 1 of 100 first choices changed' in text
    assert text.endswith("top-k adds no real gain.")


@pytest.mark.parametrize(
    "seconds, error, words",
    [
        (0.4, 0.0, "; unpad=True gives 2.50x."),
        (0.99, 0.0, "; unpad=True adds no real gain."),
        (0.4, 0.1, "gives 2.50x, but its logits differ by up to 0.1."),
    ],
)
def test_unpadding_is_judged_as_exact(seconds, error, words):
    plain = Result("", None, 1.0, 0.0, 1.0, 20.0, STEADY)
    unpadded = Result("", None, seconds, error, 1.0, 20.0, (seconds,) * 3, 1 / seconds, unpad=True)
    report = Report("m", "decoder", "cpu", 9, 9, "logit", 10.0, "", [plain, plain, unpadded])
    assert verdict(report).text.endswith(words)
