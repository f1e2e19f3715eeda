"""The reader of metrics that `tune` and `pairs:KEY` share."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab_parsers import NoResultError, find_parser


def read(name, log):
    return find_parser(f"pairs:{name}")(log).value


def bar(*values, end=""):
    draw = "\rfit:  50%|██  | 4/8 [00:01<00:01,  3.10it/s, acc={}, lr=1e-3]"
    return "".join(map(draw.format, values)) + end


SPELLINGS = {
    "   0.25": 0.25,
    "-1.5e-3.": -0.0015,
    "\u22122.5": -2.5,
    "1.5D+03": 1500,
    "2.5 x 10^3": 2500,
    "64.5 %": 64.5,
    "3.2x": 3.2,
    "0.25 (best so far)": 0.25,
    "0.25 min 0.1": 0.25,
    "4 s=5": 4,
    "4,y=5": 4,
    "4 apples": 4,
    "0.25x=0.5": 0.5,
    "0.25y=0.5": 0.25,
    "1,234,567.5": 1234567.5,
    "12,34,567": 1234567,
    "1_024": 1024,
    "9\u2019876.5": 9876.5,
    "9\u202f876,5": 9876.5,
    "9.876,5": 9876.5,
    "0,125": 0.125,
    "12,5": 12.5,
    "12.5k": 12500,
    "1.5 M tokens/s": 1.5e6,
    "1.5 Mtok/s": 1.5e6,
    "120 req/min": 2,
    "3 TFLOP/s": 3e12,
    "3 GFLOPS": 3e9,
    "250ms": 0.25,
    "250 µs": 0.00025,
    "250 milliseconds": 0.25,
    "250 ms/step": 0.25,
    "250 ± 3 ms": 0.25,
    "250ms 900ms": 0.25,
    "250 (ms)": 0.25,
    "1.5k/s": 1500,
    "3 ns/day": 3,
    "0.25 ✓": 0.25,
    "2 min": 120,
    "1m30.5s": 90.5,
    "1 h 2 min 3 s": 3723,
    "0:03:04.5": 184.5,
    "1 day, 0:00:01": 86401,
    "2 KiB": 2048,
    "2kB": 2000,
    "1Gi": 2**30,
    "1.5 GB/s": 1.5e9,
    "800 Mbit/s": 1e8,
    "8 Gbps": 1e9,
    "'0.25'": 0.25,
    "[0.25]": 0.25,
    "tensor(1.)": 1,
    "tensor([[2.5000e-01]], device='cuda:0', grad_fn=<MeanBackward0>)": 0.25,
    "np.float32(0.25)": 0.25,
    "Array(0.25, dtype=float32, weak_type=True)": 0.25,
    "tf.Tensor(0.25, shape=(), dtype=float32)": 0.25,
    "<tf.Tensor: shape=(), dtype=float32, numpy=0.25>": 0.25,
}


@pytest.mark.parametrize(("text", "value"), SPELLINGS.items())
def test_spellings_of_a_number(text, value):
    assert read("x", f"x=99\nx={text}\n") == value


@pytest.mark.parametrize(
    "text",
    [
        *("", " y=3", "None", "-nan", "1e999", "3/4", "1-5", "0x1f", "0.25.5", "0.2500.125", "5m"),
        *("12 345", "0.5,3", "tensor(nan)", "tensor([1., 2.])", "[1, 2]", "2024-01-02"),
    ],
)
def test_an_unreadable_last_value_lets_no_earlier_one_stand(text):
    with pytest.raises(NoResultError, match=r"x=.*not a finite number"):
        read("x", f"x=99\nx={text}\n")


@pytest.mark.parametrize(
    ("name", "log"),
    [
        ("loss", "loss=9\n3/3 ━━━━ 0s 2ms/step - loss: 0.25 - val_loss: 0.75"),
        ("loss", "loss=9\n[rank0]:2026-01-02 03:04:05 INFO loss: 0.25"),
        ("loss", "loss=9\nFinal loss: 0.25\nBest loss: 0.125\nloss: done"),
        ("loss", "loss=9\niter 20: loss 0.25, time 31.5ms"),
        ("loss", "loss=9\nstep:3/3 loss:0.25 train_time:5ms"),
        ("loss", "loss=9\n│   loss   │   0.25   │\n│  val_loss  │  3  │"),
        ("loss", "loss=0.25\nloss 3 times too high\n+ echo loss=7\n--loss 0.5"),
        ("loss", "loss=0.25\nNamespace(betas=(0.9, 0.99), loss=3)\nconfig: {'loss': 'mse'}"),
        ("loss", "loss=9\nloss.....: ~0.25"),
        ("loss", "loss=9\n[('loss', 0.25), ('acc', 1)]"),
        ("loss", "loss=9\nloss tensor(0.25)"),
        ("loss", "params={'lr': 1} loss=0.25"),
        ("loss", '{"loss": 9}\n[a] {b.py:3} {"step":2,"loss":0.25,"args":{"loss":"l1"}}'),
        ("loss", '{"level": "info", "msg": "loss=0.25"}'),
        ("loss", 'loss=9\ntrimtab-metrics: {"loss": 0.25}\nfinal loss=3'),
        ("eval.loss", '{\n  "eval": {\n    "loss": 0.25\n  },\n  "train": {"loss": 3}\n}'),
        ("eval_loss", "\x1b[A{'eval_loss': '0.25', 'eval_runtime': '3'}"),
        ("eval_loss", "{'epoch': 2.0,\n 'eval_loss': np.float64(0.25)}"),
        ("eval/loss", "  eval/loss      =     0.25"),
        ("val loss", "step 5: train loss 0.75, val loss 0.25"),
        ("Rate (tok/s)", "Rate (tok/s):    0.25   \nPeak Rate (tok/s):  3.00"),
        ("Mean TTFT", "Mean TTFT (ms):   250.00\nP99 TTFT (ms):  900.00"),
        ("p99_ms", "p99_ms=250us"),
        ("acc", bar(0.5, 0.75) + "acc=0.25\n" + bar(0.75, 0.75, end="\n")),
        ("acc", bar(0.5) + "acc=0.25\n" + bar(0.75, end="\n")),
        ("acc", "test acc=0.25\n" + bar(0.5, 0.625, 0.75, end="\n")),
        ("acc", "acc=0.125\n" + bar(0.5, 0.25)),
        ("acc", "initial test acc=0.125\n" + bar(0.25)),
        ("acc", "test acc=0.25\nEpoch 1/1 ━━━━━━━ 2/2 0:00:01 • 0:00:00 9.1it/s acc: 0.990"),
        ("acc", "\racc=0.25: 100%|██| 8/8 [00:01<00:00,  3.10it/s]"),
    ],
)
def test_the_print_that_counts(name, log):
    assert read(name, log) == 0.25


@pytest.mark.parametrize(
    ("name", "log", "reason"),
    [
        ("loss", '{"loss": 1}\n{"loss": null}', "loss: null, not a finite"),
        ("loss", "loss: 1\nloss: N/A", "loss: N/A"),
        ("loss", "│ loss │ 0.5 │ 0.75 │", "not a finite number with one reading"),
        ("loss", "loss=0,951\nloss=1,234", "decimal comma"),
        ("loss", '{"lm": {"loss": 1}, "aux": {"loss": 2}}', "both lm.loss: 1 and aux.loss: 2"),
        ("rate", "Input rate: 5\nOutput rate: 7", "ambiguous.*'Output rate'"),
        ("qps", "Namespace(qps=10)\nachieved QPS 7.5", "only among its options"),
        ("mean_ttft", "Requests: 5\nMean TTFT (ms):  3.5", r"only for Mean TTFT \(ms\)"),
    ],
)
def test_what_cannot_be_told_is_refused_by_name(name, log, reason):
    with pytest.raises(NoResultError, match=reason):
        read(name, log)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*SPELLINGS, *"x=:,.'\"{}[]()| \n\r1e-", "x=", "9" * 400, "٣"])))
def test_any_output_gives_a_number_or_a_reason(pieces):
    with contextlib.suppress(NoResultError):
        assert abs(read("x", "x=" + "".join(pieces))) < 1e150


def test_lines_that_differ_in_their_names_are_no_repeats():
    log = "top1=1\ntop5=2\ntop1=3\nTop 1: 4\nTop 5: 5\nx=6\n"
    assert find_parser("pairs:x")(log).values == {"top1": 3, "top5": 2, "x": 6}
    assert read("Top 1", log) == 4


@pytest.mark.parametrize(
    ("name", "log", "value"),
    [
        ("f1", "f1=0.7\n/a/b.py:9: RuntimeWarning: invalid value\n  f1 = 2 * p * r\n", 0.7),
        ("f1", "f1=0.7\nb.py:9: UserWarning: shape\n  f1 = score(a, b)\n  f1 = 0.8\n", 0.8),
        ("f1", 'f1=0.7\n[rank1]:   File "b.py", line 4, in f\n[rank1]:     f1 = 0.0\n', 0.7),
        ("took", "took: 3 min, 20 sec\n", 200),
        ("took", "took: 1 hour, 2 minutes and 3 seconds\n", 3723),
        ("took", "Training took 0:02:05\n", 125),
        ("auc", "auc: 0.5\nFinal auc on the held-out set: 0.8\n", 0.8),
        ("auc", "auc: 0.5\nTest auc after 3 epochs: 0.8\nauc on the training set: 0.9\n", 0.8),
        ("auc", "auc: 0.5\nauc (test): 0.8\n", 0.8),
        ("auc", "auc: 0.5\nauc at step 40: 0.8\nauc of the rare class: 0.1\n", 0.8),
        ("auc", "auc: 0.5\nauc ...... 0.8\n", 0.8),
        ("auc", '{"auc": 0.8, "classes": {"owl": {"auc": 0.1}}}\n', 0.8),
        ("cost", "cost: 2\ncost: $0.75\n", 0.75),
        ("AP@0.5", "AP@0.5: 0.6\nAP@0.5:0.95: 0.3\n", 0.6),
        ("AP@0.5:0.95", "AP@0.5 = 0.6, AP@0.5:0.95 = 0.3\n", 0.3),
    ],
)
def test_the_words_around_a_value_are_read_too(name, log, value):
    assert read(name, log) == value


@pytest.mark.parametrize(
    "last",
    [
        " is NaN, stopping",
        ": diverged",
        ": timeout",
        ": 3 / 4",
        ": 3 out of 4",
        " = 3 + 1",
        ": 3 -> 1",
    ],
)
def test_a_failure_or_a_first_term_is_no_value(last):
    with pytest.raises(NoResultError):
        read("score", f"score: 2\nscore{last}\n")


def test_a_hexadecimal_number_is_not_read_as_zero():
    with pytest.raises(NoResultError):
        read("mask", "mask=0xfe:0x1c\n")
