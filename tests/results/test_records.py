"""The public result classes wrap records."""

import pickle

import numpy as np
import pytest

import tensornormal as tn
from tensornormal.messages import format_option, get_command_text

DATA = np.random.default_rng(0).normal(size=(12, 4, 3))


@pytest.fixture
def checks():
    return tn.diagnose(tn.fit(DATA, 0), n_simulations=19)


def test_assigned_notes_and_findings_appear_in_the_summaries(checks):
    fit = tn.fit(DATA, 0)
    fit.notes = ["A fit note."]
    checks.notes, checks.findings = ["A check note."], ["A finding."]
    assert "A fit note." in fit.summary()
    assert "A check note." in checks.summary()
    assert "A finding." in checks.summary()


def test_envelopes_are_simulated_once_and_survive_pickling(checks):
    envelopes = checks.record.envelopes
    assert checks.record.envelopes is envelopes
    restored = pickle.loads(pickle.dumps(checks))
    assert str(restored) == str(checks)
    np.testing.assert_array_equal(
        restored.record.envelopes.draws["cells"], envelopes.draws["cells"]
    )


def test_rank_selection_survives_pickling():
    selection = tn.select_rank(DATA, [1], n_simulations=39)
    restored = pickle.loads(pickle.dumps(selection))
    assert str(restored) == str(selection)
    assert restored.fits[restored.rank].record is restored.record.fits[restored.rank]


@pytest.mark.parametrize(
    ("option", "expected"),
    [(format_option("max_iter"), "--max-iter"), (format_option("missing", -999), "--missing=-999")],
)
def test_command_formats_each_option_once(option, expected):
    assert get_command_text(tn.InputError("Pass " + option + ".")) == f"Pass {expected}."
