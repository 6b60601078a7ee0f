import numpy as np
import pytest

from experiments.zoo.table import tables
from experiments.zoo.tasks import pooled_cosine, same_class, same_decision, same_string, text_iou


def frames(*symbols):
    return np.eye(3)[None, list(symbols)]


def test_strings_are_compared_after_ctc_decoding():
    exact = [frames(1, 1, 0, 2), frames(1, 0, 1, 0)]
    assert same_string(exact, [frames(0, 1, 2, 2), frames(1, 1, 1, 0)], []) == 0.5


def test_padding_stays_out_of_the_pooled_embedding():
    exact, rounded = np.array([[[[1, 0], [9, 9]]], [[[1, 1], [-9, 0]]]], float)[:, None]
    feeds = [{"attention_mask": np.array([[1, 0]])}]
    assert pooled_cosine(exact, rounded, feeds) == pytest.approx(0.5**0.5)


def test_thresholded_measures():
    exact, rounded = np.array([[[0.9, 0.4, 0.0, 0.1]], [[0.6, 0.2, 0.7, 0.1]]])
    assert text_iou(exact, rounded, []) == pytest.approx(1 / 3)
    assert same_decision(exact, rounded, []) == 0.75
    assert same_class(exact, rounded, []) == 0


def test_a_failed_trial_shows_in_the_table():
    trials = {"default-ax650": {"score": 0.995, "wide_macs": 0.25}, "onnxruntime-ax650": {"error": "boom"}}
    assert "| 0.99 | 0.9950 |  | failed |" in tables({"minilm": trials})
