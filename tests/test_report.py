"""Reports and error curves, against direct computation."""

import html.parser

import arviz as az
import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
import reference
import xarray as xr
from matplotlib import pyplot
from sampling import draw_chain, draw_nested_run, draw_resampled

import jax_kt as kt

matplotlib.use("agg")
# A report calls some functions for each of 128 projections, where the checks take most of the time.
pytestmark = pytest.mark.usefixtures("no_shape_checks")

KEY = jax.random.key(0)
STANDARD = kt.StandardThinning()
# One shape throughout, so that little compiles.
X = np.random.default_rng(0).normal(size=(400, 3)) * np.array([[1, 10, 100]])
BANDWIDTH = np.array([2.0, 20.0, 200.0])
KERNEL = kt.Gaussian(BANDWIDTH)
INDICES = np.arange(20)
STANDARD_INDICES = np.arange(19, 400, 20)
NAMES = [r"$\frac$", "<b>a</b>", "c & d"]


def build_coreset(rows=INDICES, weights=None, **fields):
    weights = np.ones(len(rows)) if weights is None else weights
    return kt.Coreset(rows, weights / weights.sum(), KERNEL, 400, **fields)


def compute_mmd(x, x_weights, y, y_weights):
    return reference.compute_mmd(x, y, BANDWIDTH, x_weights, y_weights)


def format_report(report):
    return " ".join(repr(report).split())


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_report_fields_match_definitions():
    report = kt.report(X, build_coreset())
    sd = X.std(axis=0)
    assert not report.estimated
    assert report.ksd is None
    for errors, y in (report, X[INDICES]), (report.standard, X[STANDARD_INDICES]):
        exact = compute_mmd(X, np.ones(400), y, np.ones(20))
        np.testing.assert_allclose(errors.mmd, exact, rtol=1e-3)
        np.testing.assert_allclose(errors.mean, abs(y.mean(axis=0) - X.mean(axis=0)) / sd)
        np.testing.assert_allclose(errors.sd, abs(y.std(axis=0) - sd) / sd)
        levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
        ends = np.quantile(X, levels, axis=0, method="inverted_cdf")
        actual = (y[:, None] <= ends).mean(axis=0)
        np.testing.assert_allclose(errors.quantile, abs(actual - levels[:, None]).max(axis=0))
        ranks = np.sort((X[:, None] <= y).sum(axis=0), axis=0)
        gaps = np.diff(ranks, axis=0, prepend=0, append=401) - 1
        np.testing.assert_allclose(errors.gap, gaps.max(axis=0) / 400)
        assert errors.worth == min(errors.worths.values())
        assert type(errors.worth) is float
    assert report.divergences is report.mean_shift is report.sd_ratio is None
    assert f"{report.mean.max():.3f}  x[{report.mean.argmax()}]" in repr(report)


def test_report_uses_input_weights_and_signed_coreset_weights():
    input_weights = np.linspace(0, 1, 400) ** 2
    coreset_weights = np.linspace(-0.2, 1, 20)
    report = kt.report(X, build_coreset(weights=coreset_weights, input_weights=input_weights))
    np.testing.assert_allclose(
        report.mmd, compute_mmd(X, input_weights, X[INDICES], coreset_weights), rtol=1e-3
    )
    sd = np.sqrt(np.diag(np.cov(X.T, aweights=input_weights, ddof=0)))
    np.testing.assert_allclose(
        report.mean,
        abs(
            coreset_weights @ X[INDICES] / coreset_weights.sum()
            - input_weights @ X / input_weights.sum()
        )
        / sd,
    )
    baseline = kt.thin(KEY, X, 20, kernel=KERNEL, method=STANDARD, weights=input_weights)
    expected = compute_mmd(X, input_weights, baseline.take(X), np.asarray(baseline.weights))
    np.testing.assert_allclose(report.standard.mmd, expected, rtol=1e-3)
    assert "negative weight" in [t.get_text() for t in report.plot(["x[0]"]).legends[0].texts]


def test_offsets_and_constant_columns_add_no_error():
    plain = kt.report(X * [1, 1, 0], build_coreset())
    shifted = kt.report(X * [1, 1, 0] + 1e9 + 0.1, build_coreset())
    np.testing.assert_allclose(shifted.mmd, plain.mmd, rtol=1e-3)
    np.testing.assert_allclose(shifted.sd, plain.sd, rtol=1e-3)
    assert shifted.mean[2] == shifted.sd[2] == shifted.quantile[2] == 0
    low, high = shifted.plot("x[2]").axes[0].get_xlim()
    assert low < 1e9 < high


def test_report_reads_chains_and_labels_like_thin():
    chains = X.reshape(4, 100, 3)
    coreset = build_coreset(sample_shape=(4, 100))
    labelled = xr.DataArray(chains, {"town": ["Ely", "Ayr", "Rye"]}, ("chain", "draw", "town"), "t")
    reports = [kt.report(x, coreset) for x in (X, {"theta": chains}, labelled)]
    assert [report.names[1] for report in reports] == ["x[1]", "theta[1]", "t[Ayr]"]
    assert len({report.mmd for report in reports}) == 1


def test_names_are_plain_text_in_html_and_plots():
    report = kt.report(pd.DataFrame(X, columns=NAMES), build_coreset())
    texts = []
    parser = html.parser.HTMLParser()
    parser.handle_data = texts.append
    parser.feed(report._repr_html_())
    worst_names = {
        NAMES[values.argmax()]
        for errors in (report, report.standard)
        for values in (errors.mean, errors.sd, errors.quantile)
    }
    assert NAMES[1] in worst_names
    assert all(any(text.endswith(name) for text in texts) for name in worst_names)

    figure = report.plot()
    figure.canvas.draw()
    assert [axes.get_xlabel() for axes in figure.axes[-3:]] == NAMES
    np.testing.assert_array_equal(
        figure.axes[-2].collections[1].get_offsets(), X[STANDARD_INDICES, 1:]
    )
    np.testing.assert_array_equal(figure.axes[-2].collections[2].get_offsets(), X[INDICES, 1:])


def test_worth_for_one_variable_matches_definition():
    z = (X[:, 0] - X[:, 0].mean()) / X[:, 0].std()
    rows = np.argsort(z)[5::20]

    def compute_worth(f):
        errors = (f[rows].mean(axis=0) - f.mean(axis=0)) ** 2
        own_error = np.minimum(errors / (f[rows].var(axis=0) + 1e-30), 1 / 20)
        return 1 / np.maximum(errors / f.var(axis=0), own_error).mean()

    def compute_tail_worth(*ends):
        levels = np.geomspace(*ends, 24)
        lows, highs = (np.quantile(z, q, method="inverted_cdf") for q in (levels, 1 - levels))
        return compute_worth(np.hstack([z[:, None] <= lows, z[:, None] >= highs]))

    expected = [
        compute_worth(z),
        compute_worth(z**2),
        min(compute_tail_worth(0.01, 0.1), compute_tail_worth(0.1, 0.5)),
    ]
    worths = kt.report(X[:, [0, 0, 0]], build_coreset(rows)).worths
    np.testing.assert_allclose([worths[k] for k in ("means", "variances", "tails")], expected, 0.02)


def test_worth_detects_error_across_narrow_ridge():
    # The points match every coordinate, but all lie on one side of the ridge.
    x = X[:, :1] + np.array([[0, 1e-3, 0]]) * X
    side = np.flatnonzero(X[:, 1] > 0)
    rows = side[np.argsort(x[side, 0])[np.linspace(5, len(side) - 6, 20).astype(int)]]
    report = kt.report(x, build_coreset(rows))
    whitened = X[:, :2] / X[:, :2].std(axis=0)
    offset = whitened[rows].mean(axis=0) - whitened.mean(axis=0)
    assert report.mean.max() < 0.15
    assert 0.5 < report.worths["means"] * (offset**2).mean() < 1.2


@pytest.mark.slow
def test_intervals_from_worth_cover_other_functions():
    generator = np.random.default_rng(3)
    z_scores = []
    for _ in range(10):
        whitened = generator.normal(size=(400, 3))
        x = whitened @ np.linalg.cholesky(0.99 + 0.01 * np.eye(3)).T * np.array([[1, 10, 100]])
        herded_indices = reference.run_herding(reference.compute_gram(x, x, BANDWIDTH), 20)
        coreset = build_coreset(herded_indices)
        worths = kt.report(x, coreset).worths
        projections = whitened @ generator.normal(size=(3, 200))
        projections = (projections - projections.mean(axis=0)) / projections.std(axis=0)
        functions = (projections, projections**2, projections > 1.6)
        z_scores.append(
            [
                abs(coreset.take(f).mean(axis=0) - f.mean(axis=0)) / f.std(axis=0) * worth**0.5
                for f, worth in zip(functions, worths.values(), strict=True)
            ]
        )
    assert (np.mean(np.array(z_scores) < 1.96, axis=(0, 2)) > 0.9).all()
    # Nor are the intervals much wider than they need be.
    assert (np.mean(np.square(z_scores), axis=(0, 2)) > 0.3).all()


def test_errors_are_detected_despite_heavy_tail():
    x = np.exp(2 * X / X.std(axis=0))
    # These points leave out the lower half of x[0], which spans a small part of its sd.
    report = kt.report(x, build_coreset(np.argsort(x[:, 0])[205::10]))
    np.testing.assert_allclose([report.quantile[0], report.gap[0]], [0.5, 205 / 400])
    assert report.worths["tails"] < report.standard.worths["tails"]
    assert f"{report.gap[0]:.1%} x[0] < {np.sort(x[:, 0])[205]:.5g}" in format_report(report)
    # Missing every large value is a small error beside the variance of x^2, but earns no credit.
    bulk = kt.report(x, build_coreset(np.argsort(x.max(axis=1))[:20]))
    np.testing.assert_allclose(bulk.worths["variances"], 20)


def test_printed_worth_is_at_most_effective_size():
    weights = np.where(np.arange(400) < 5, 1, 1e-9)
    report = kt.report(X, build_coreset(np.repeat(np.arange(5), 4), input_weights=weights))
    assert report.worths["means"] > 1e6
    assert 2 < report.effective_size <= max(report.effective_sizes.values()) < 5.001
    rows = [line.split() for line in repr(report).splitlines() if line.startswith("  for ")]
    printed = [[float(cell[1:]) for cell in row[-3:]] for row in rows]
    expected = [
        [1 / (1 / e.worths[family] + 1 / size) for e in (report, report.standard)] + [size]
        for family, size in report.effective_sizes.items()
    ]
    np.testing.assert_allclose(printed, expected, rtol=0.05)
    assert "least worth over the sample's own" in format_report(report)


def test_effective_size_includes_autocorrelation_and_disagreeing_chains():
    assert 250 < kt.report(X, build_coreset()).effective_size <= 400
    slow = kt.report(draw_chain(np.random.default_rng(2), 0.8, (600, 3))[200:], build_coreset())
    np.testing.assert_allclose(slow.effective_sizes["means"], 400 * 0.2 / 1.8, rtol=0.3)
    separated_chains = X.reshape(2, 200, 3) + np.array([0, 20]).reshape(2, 1, 1)
    for x in separated_chains, separated_chains.swapaxes(0, 1):
        sizes = kt.report(x, build_coreset(sample_shape=x.shape[:2])).effective_sizes
        assert sizes["means"] < 4
        assert sizes["variances"] < 4


def test_effective_size_ignores_order_of_frame_with_birth_contours():
    frame = pd.DataFrame(X[np.argsort(abs(X[:, 0]))], columns=NAMES)
    assert kt.report(frame, build_coreset()).effective_size < 20
    nested = kt.report(frame.assign(logL=0.0, logL_birth=0.0), build_coreset())
    np.testing.assert_allclose(nested.effective_size, 400)


def test_effective_size_counts_copies_of_draw_once():
    samples = draw_resampled(np.random.default_rng(0), 80, X.shape)
    counts = np.unique(samples, axis=0, return_counts=True)[1]
    sizes = kt.report(samples, build_coreset()).effective_sizes
    assert 0.7 < sizes["means"] * (counts @ counts) / 400**2 <= 1.001


def test_effective_size_ignores_order_of_weighted_nested_run():
    samples, weights = draw_nested_run(np.random.default_rng(0), 25, X.shape)
    report = kt.report(samples, build_coreset(input_weights=weights))
    assert report.effective_size == pytest.approx(weights.sum() ** 2 / (weights @ weights), 1e-4)


def test_report_counts_recorded_divergences():
    flags = np.arange(400) % 60 == 0
    stats = {"diverging": flags.reshape(4, 100)}
    groups = {"posterior": {"x": X.reshape(4, 100, 3)}, "sample_stats": stats}
    data = az.from_dict(**groups) if az.__version__ < "1" else az.from_dict(groups)
    frame = pd.DataFrame(X, columns=NAMES).assign(divergent__=flags * 1.0)
    for x, shape in (frame, ()), ({"x": X, "divergent__": flags}, ()), (data, (4, 100)):
        report = kt.report(x, build_coreset(sample_shape=shape))
        assert report.divergences == 7
        assert "diverged at 7 of" in format_report(report)
    without_divergences = kt.report(frame.assign(divergent__=0), build_coreset())
    assert without_divergences.divergences == 0
    assert "diverged" not in format_report(without_divergences)


def test_report_notes_mode_without_point():
    # The other modes hide the missed one in every marginal.
    corners = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]])
    x = 0.02 * X / X.std(axis=0) * [1, 1, 0] + corners[np.arange(400) // 120]
    missed = kt.report(x, build_coreset(np.arange(0, 360, 18)))
    np.testing.assert_allclose(missed.uncovered, 0.1, atol=0.01)
    assert int(format_report(missed).split("as does draw ")[1].split(",")[0]) >= 360
    actual = kt.report(x, build_coreset(STANDARD_INDICES))
    assert actual.uncovered == 0
    assert "far from" not in format_report(actual)


def test_plot_rescales_heavy_tails_and_stays_within_bounds():
    z = X / X.std(axis=0)
    x = np.stack([np.exp(2 * z[:, 0]), 1000 + z[:, 1] / z[:, 2], np.sin(z[:, 2]) ** 2], axis=1)
    figure = kt.report(x, build_coreset()).plot()
    figure.canvas.draw()
    for column, axes in zip(x.T, [a for a in figure.axes if a.patches], strict=True):
        assert axes.get_xlim() == (column.min(), column.max())
        for patch, rows in zip(axes.patches, (slice(None), STANDARD_INDICES, INDICES), strict=True):
            heights, edges, _ = patch.get_data()
            assert (edges[0], edges[-1]) == axes.get_xlim()
            counts = np.histogram(column[rows], edges)[0]
            np.testing.assert_allclose(heights, counts / len(column[rows]), atol=1e-12)
        assert axes.patches[0].get_data().values.max() < 0.6


def test_errors_with_scores_are_against_reweighted_sample():
    # These scores are those of a narrower density, with its first mean elsewhere.
    scores = -2 * (X - [0.5, 0, 0]) / np.array([[1, 10, 100]]) ** 2
    samples = {"a": X[:, 0], "b": X[:, 1:]}
    scores = {"a": scores[:, 0], "b": scores[:, 1:]}
    coreset = kt.thin(KEY, samples, 20, method=STANDARD, scores=scores)
    report = kt.report(samples, coreset)
    input_weights = np.asarray(coreset.debiased_weights, float)
    expected = kt.ksd(
        coreset.take(samples), coreset.scores, coreset.kernel, weights=coreset.weights
    )
    np.testing.assert_allclose(report.ksd, expected, rtol=1e-5)

    mean = input_weights @ X / input_weights.sum()
    sd = np.sqrt(np.diag(np.cov(X.T, aweights=input_weights, ddof=0)))
    for errors, y in (report, coreset.take(X)), (report.standard, X[STANDARD_INDICES]):
        np.testing.assert_allclose(errors.mean, abs(y.mean(axis=0) - mean) / sd, atol=1e-6)
    np.testing.assert_allclose(report.mean_shift, (mean - X.mean(axis=0)) / X.std(axis=0))
    np.testing.assert_allclose(report.sd_ratio, sd / X.std(axis=0))
    np.testing.assert_allclose(report.sd_ratio, 0.5**0.5, atol=0.1)
    assert (
        0.3
        < report.effective_size * (input_weights @ input_weights) / input_weights.sum() ** 2
        < 1.001
    )
    assert f"a {report.mean_shift[0]:+.3f} sd {report.sd_ratio[0]:.3f}" in format_report(report)
    assert "If your chain has converged" in format_report(report)
    assert "partly debiased" not in format_report(report)
    with_scores = kt.report(samples, coreset, scores=scores)
    np.testing.assert_allclose(with_scores.sd_ratio, report.sd_ratio, rtol=1e-3)


def test_report_notes_too_few_effective_draws_for_debiasing():
    weights = np.where(np.arange(400) < 5, 1, 1e-9)
    report = kt.report(X, build_coreset(debiased_weights=weights))
    assert "only partly debiased" in format_report(report)


def test_mmd_and_ksd_use_coreset_kernel():
    input_weights = np.linspace(0, 1, 400)
    scores = -X[INDICES] / np.array([[1, 10, 100]]) ** 2
    coreset = kt.Coreset(
        INDICES, np.full(20, 0.05), KERNEL, 400, scores=scores, debiased_weights=input_weights
    )
    report = kt.report(X, coreset)
    np.testing.assert_allclose(
        report.mmd, compute_mmd(X, input_weights, X[INDICES], np.ones(20)), rtol=1e-3
    )
    y = X[INDICES]
    z = (y[:, None] - y[None]) / BANDWIDTH**2
    drift = np.sum(z * (scores[:, None] - scores[None] - z) + BANDWIDTH**-2, axis=2)
    stein = reference.compute_gram(y, y, BANDWIDTH) * (scores @ scores.T + drift)
    np.testing.assert_allclose(report.ksd, np.sqrt(stein.mean()), rtol=1e-4)


@pytest.mark.slow
def test_estimate_for_long_sample_resolves_small_mmd():
    # On a lattice the kernel factorises, so the exact MMD is cheap even for many distinct points.
    cells = np.rint(8 * np.random.default_rng(1).normal(size=(40_001, 3))).astype(int) + 40
    assert len(np.unique(cells, axis=0)) > 20_000
    line = np.exp(-((np.arange(81)[:, None] - np.arange(81)) ** 2) / (2 * 8**2))

    def compute_embedding(rows, weights):
        grid = np.zeros((81, 81, 81))
        np.add.at(grid, tuple(cells[rows].T), weights)
        return np.einsum("ai,bj,ck,ijk->abc", line, line, line, grid, optimize=True)[*cells.T]

    def compute_exact_mmd(rows, weights):
        signs = np.bincount(rows, weights, len(cells)) - 1 / len(cells)
        return np.sqrt(signs @ compute_embedding(slice(None), signs))

    rows = np.arange(400)
    inner = line[cells[rows, None], cells[rows]].prod(axis=-1) + 1e-5 * np.eye(400)
    weights = np.linalg.solve(inner, compute_embedding(slice(None), 1 / len(cells))[rows])
    weights /= weights.sum()
    report = kt.report(cells / 8, kt.Coreset(rows, weights, kt.Gaussian(1.0), len(cells)))
    assert report.estimated
    assert f"~{report.mmd:.2e}" in repr(report)
    np.testing.assert_allclose(report.mmd, compute_exact_mmd(rows, weights), rtol=0.05)
    # A subsample as long as the summary would itself be further off than the coreset.
    assert compute_exact_mmd(np.arange(2**14), np.full(2**14, 2.0**-14)) > report.mmd


def test_error_curve_matches_coresets_of_each_size():
    class First(kt.Method):
        def __call__(self, key, measure, size):
            return jax.numpy.arange(size)

    curve = kt.error_curve(KEY, X, [20, 5], kernel=KERNEL, method=First())
    assert curve.sizes.tolist() == [5, 20]
    for actual, step in (
        (curve.mmd, lambda m: X[:m]),
        (curve.standard_mmd, lambda m: X[400 // m - 1 :: 400 // m]),
    ):
        exact = [compute_mmd(X, np.ones(400), step(m), np.ones(m)) for m in curve.sizes]
        np.testing.assert_allclose(actual, exact, rtol=1e-3)
    expected = np.sqrt((1 - reference.compute_gram(X, X, BANDWIDTH).mean()) / curve.sizes)
    np.testing.assert_allclose(curve.independent_mmd, expected, rtol=0.03)
    np.testing.assert_array_equal(curve.plot().axes[0].lines[0].get_ydata(), curve.mmd)
    assert f"{curve.mmd[0]:.2e}" in repr(curve)
    assert f"{curve.mmd[0]:.2e}" in curve._repr_html_()


@pytest.mark.slow
def test_default_error_curve_is_close_to_thin():
    x = reference.draw_normal(5000, 4)
    kernel = kt.Gaussian(2.0)
    curve = kt.error_curve(KEY, x, [12, 50, 200], kernel=kernel)
    own_error = reference.compute_mmd(x, kt.thin(KEY, x, 50, kernel=kernel).take(x), 2.0)
    assert curve.mmd[1] == pytest.approx(own_error, rel=0.15)
    assert (curve.mmd[1:] < curve.mmd[:-1] / 2).all()


ERRORS = {
    "must be the Coreset": lambda: kt.report(X, X[INDICES]),
    "has 20 rows, but there are 400": lambda: kt.report(X[INDICES], build_coreset()),
    "one coreset": lambda: kt.report(
        X, build_coreset(np.stack([INDICES, INDICES]), np.ones((2, 20)))
    ),
    "under jit": lambda: jax.jit(lambda x: kt.report(x, build_coreset()))(X),
    "weights are NaN": lambda: kt.report(X, build_coreset(weights=np.full(20, np.nan))),
    "names must be some of": lambda: kt.report(X, build_coreset()).plot(["mu"]),
    "sizes must list": lambda: kt.error_curve(KEY, X, 20),
    "sizes is empty": lambda: kt.error_curve(KEY, X, []),
    "only 400 samples": lambda: kt.error_curve(KEY, X, [20, 500]),
    "look like chains": lambda: kt.error_curve(KEY, X.reshape(4, 100, 3), [2]),
}
TYPE_ERRORS = {"must be the Coreset", "one coreset", "under jit", "sizes must list"}


@pytest.mark.parametrize("message", ERRORS)
def test_invalid_arguments_raise_with_cause(message):
    with pytest.raises(TypeError if message in TYPE_ERRORS else ValueError, match=message):
        ERRORS[message]()


def test_report_notes_coreset_barely_better_than_standard_thinning():
    assert "barely better" in str(kt.report(X, build_coreset(STANDARD_INDICES)))
    herded_indices = reference.run_herding(reference.compute_gram(X, X, BANDWIDTH), 20)
    assert "barely better" not in str(kt.report(X, build_coreset(herded_indices)))
