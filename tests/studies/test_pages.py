from dataclasses import replace

import pytest

import worldgauge as wg
from tests.report.browser import chromium, visit
from tests.studies import (
    test_compare,
    test_correlate,
    test_diagnose,
    test_experiment,
    test_failures,
    test_rank,
    test_sweep,
)

TEXT = "<script>alert(1)</script> $x^$"


def comparison():
    return wg.compare(test_compare.run(), test_compare.run(test_compare.point(0.4), name=TEXT))


def experiment():
    return test_experiment.run(replace(test_experiment.PLAN, hypothesis=TEXT))


def correlations():
    measures, returns = test_correlate.sweep()
    return wg.correlate(measures.rename(columns={"loss": TEXT}), returns)


def failures():
    return test_failures.found(TEXT)


def diagnosis():
    return replace(test_diagnose.flipped_reward(), name=TEXT)


def ranking():
    return test_rank.ranked(TEXT)


def sweep():
    swept = wg.load_sweep(test_sweep.STORED)
    return replace(swept, rows=[*swept.rows, swept.rows[0]._replace(name=TEXT)])


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.mark.parametrize("study", [comparison, experiment, correlations, failures, diagnosis, ranking, sweep])
def test_a_page_keeps_text_as_text_and_fits_a_phone(browser, tmp_path, study):
    result, file = study(), tmp_path / "page.html"
    file.write_text(result.to_html(), encoding="utf-8")
    with visit(browser, file, width=390) as seen:
        assert TEXT in seen.page.inner_text("main")
        assert seen.page.locator("figure svg").count()
        assert seen.page.evaluate("document.documentElement.scrollWidth") <= 390
        assert not seen.errors + seen.requests
    assert "<script>" in repr(result)
