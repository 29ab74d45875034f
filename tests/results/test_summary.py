"""The text and HTML summaries of a fit."""

import dense
import pytest

import tensornormal as tn


def fit_with_label(label):
    x = dense.draw_labeled_data().assign_coords(channel=["Fz", label, "Pz", "Oz"])
    x[:, 1] = 0
    return tn.fit(x.rename(time=label + "t"), "trial")


def test_the_summary_gives_the_model_and_its_statistics():
    fit = tn.fit(dense.draw_labeled_data(), "trial", covariance={"time": "ar1"})
    for text in str(fit.summary()), repr(fit.summary()), repr(fit), fit._repr_html_():
        for fragment in "30", "channel", "full", "time", "ar1", "free", f"{fit.log_likelihood:.4f}":
            assert fragment in text
    assert max(map(len, repr(fit).splitlines())) <= 100


def test_the_summary_contains_the_notes():
    fit = fit_with_label("Cz")
    assert fit.notes
    for note in fit.notes:
        assert note in " ".join(str(fit.summary()).split())


def test_markup_in_labels_stays_text():
    fit = fit_with_label("<script>alert(1)</script>")
    assert "<script>" in repr(fit)
    for html in fit._repr_html_(), fit.summary()._repr_html_():
        assert "<script" not in html
        assert "&lt;script&gt;" in html


@pytest.mark.parametrize("label", ["\x1b[2J", "\r", "\x07"])
def test_control_characters_in_labels_are_escaped(label):
    fit = fit_with_label(label)
    assert label not in repr(fit)
    assert label not in repr(fit.distribution)


def test_a_distribution_names_its_modes():
    text = repr(tn.fit(dense.draw_labeled_data(), "trial").distribution)
    assert all(fragment in text for fragment in ("TensorNormal", "channel", "time"))


def test_a_fit_prints_nothing_outside_a_terminal(capsys):
    tn.fit(dense.draw_data(301, (37, 29)), 0)
    assert capsys.readouterr() == ("", "")
