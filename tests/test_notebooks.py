"""The notebooks, at sizes that need few compiled programs."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import jax_kt as kt

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"

# The unit tests check shapes. Here the checks would only slow down the tracing.
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_shape_checks")]


@pytest.fixture
def run_notebook(monkeypatch, tmp_path):
    """Run a notebook with command-line arguments, check its pictures, and return its variables."""

    def run_with_arguments(file_name, arguments, picture_count):
        monkeypatch.syspath_prepend(NOTEBOOK_DIRECTORY)
        argv = [file_name, "--pictures", str(tmp_path), *arguments.split()]
        monkeypatch.setattr(sys, "argv", argv)
        variables = runpy.run_path(str(NOTEBOOK_DIRECTORY / file_name))
        byte_counts = [path.stat().st_size for path in tmp_path.glob("*.png")]
        assert len(byte_counts) == picture_count
        assert min(byte_counts) > 10_000
        return variables

    return run_with_arguments


def test_decay_rates_are_steeper_for_kernel_thinning_than_standard_thinning(run_notebook):
    arguments = "--smallest 3 --largest 5 --targets gaussian-2 mixture-4 --methods standard KT"
    notebook = run_notebook("decay_rates.py", arguments, picture_count=1)
    for decays in notebook["decays_by_target"].values():
        assert 0.1 < decays["standard"].fit_slope().value < 0.4 < decays["KT"].fit_slope().value
        assert decays["KT"].get_final_error() < decays["standard"].get_final_error() / 2

    # Compare the closed-form MMD with the MMD to a large sample from the target.
    target = notebook["TARGETS"]["mixture-4"]
    points = target.draw_sample(4, seed=0)
    sample_mmd = kt.mmd(target.draw_sample(2**14, seed=0), points, kt.Gaussian(2.0))
    assert target.compute_mmd(points, 2.0) == pytest.approx(float(sample_mmd), abs=0.02)


def test_variants_halve_errors_of_standard_thinning(run_notebook):
    arguments = "--smallest 5 --largest 5 --kernels Gaussian"
    notebook = run_notebook("variants.py", arguments, picture_count=2)
    decays = notebook["decays_by_kernel"]["Gaussian"]
    standard_decay = decays.pop("standard")
    assert list(decays) == ["target KT", "root KT", "power KT", "KT+"]
    for decay in decays.values():
        for error_name in ["MMD", *notebook["FUNCTIONS"]]:
            assert (
                decay.get_final_error(error_name) < standard_decay.get_final_error(error_name) / 2
            )
    assert len({decay.get_final_error() for decay in decays.values()}) == 4
    assert 0 < notebook["worst_error"] < notebook["error_bound"]


def test_ode_posteriors_chains_agree_and_coresets_halve_forecast_error(run_notebook):
    arguments = (
        "--smallest 5 --largest 5 --seeds 2 --methods standard KT --models Goodwin"
        " --observations 240 --burn-in 1000 --no-cardiac"
    )
    notebook = run_notebook("ode_posteriors.py", arguments, picture_count=2)
    assert len(notebook["chains"]) == 4
    reference_chain = notebook["chains"]["Goodwin, preconditioned MALA"]
    true_log_parameters = np.log(notebook["MODELS"]["Goodwin"].true_parameters)
    posterior_sds = reference_chain.std(axis=0)
    assert np.all(posterior_sds < 0.2)
    for name, chain in notebook["chains"].items():
        assert np.all(np.abs(chain.mean(axis=0) - true_log_parameters) < 4 * posterior_sds)
        assert np.all(np.abs(chain.mean(axis=0) - reference_chain.mean(axis=0)) < posterior_sds)
        assert 0.1 < notebook["acceptance_rates"][name] < 0.8
        decays = notebook["decays_by_chain"][name]
        assert decays["KT"].get_final_error() < decays["standard"].get_final_error() / 2
    forecast_errors = notebook["forecast_errors"]["Goodwin"]
    assert forecast_errors["KT"] < forecast_errors["standard"] / 2


def test_blackjax_chains_keep_burn_in_unless_scores_are_passed(run_notebook):
    notebook = run_notebook("blackjax_chains.py", "--draws 10000 --size 40", picture_count=1)
    errors = notebook["errors"]
    assert errors["stream"] == pytest.approx(errors["stored chain"], rel=0.3)
    assert errors["with scores"] < errors["stored chain"] / 2


def test_bandwidths_from_fit_kernel_reduce_integration_error(run_notebook):
    notebook = run_notebook("bandwidths.py", "--draws 4096 --seeds 4", picture_count=1)
    assert notebook["fitted_error"] < notebook["default_error"] / 3
    assert all(derivative < 0 for derivative in notebook["derivatives"])


def test_bandwidth_study_halves_held_out_error_of_median_heuristic(run_notebook):
    arguments = "--draws 2560 --size 32 --keys 2 --steps 30"
    notebook = run_notebook("bandwidth_study.py", arguments, picture_count=1)
    assert notebook["learned_error"] < notebook["median_error"] / 2


def test_lynx_hare_forecast_from_extended_coreset_matches_all_draws(run_notebook):
    notebook = run_notebook("lynx_hare.py", "--draws 1250", picture_count=1)
    assert len(notebook["outputs_by_index"]) == 193
    assert notebook["is_new"].sum() == 100
    mean = notebook["answers"]["mean"]
    np.testing.assert_allclose(mean.estimate.value, mean.expected, rtol=2e-3)
    for estimate, expected in notebook["answers"].values():
        lower, upper = estimate.interval(0.95)
        assert np.all(lower < expected)
        assert np.all(expected < upper)


def test_failure_probability_converges_over_batches(run_notebook):
    notebook = run_notebook("failure_probability.py", "--draws 5000", picture_count=1)
    expected = notebook["expected_probability"]
    probabilities = notebook["probabilities"]
    assert 0 < expected < 0.05
    assert probabilities[-1].value == pytest.approx(expected, rel=0.05)
    assert probabilities[-1].error < probabilities[0].error / 3
