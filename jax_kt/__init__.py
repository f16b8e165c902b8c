"""Kernel thinning and Compress++ in JAX."""

from ._building_blocks import (
    integration_error_bound,
    kernel_halve,
    kt_split,
    kt_swap,
    median_heuristic,
    self_balancing_walk,
)
from ._coreset import Coreset
from ._discrepancy import ksd, mmd
from ._estimate.answers import Estimate, Prediction, Sensitivity
from ._estimate.estimate import Estimates, estimate
from ._execution.sampler import thin_sampler
from ._execution.stream import Stream
from ._fit import fit_kernel
from ._kernels.base import Kernel
from ._kernels.radial import IMQ, Energy, Gaussian, Laplace, Matern, Radial
from ._kernels.separable import BSpline, Sinc, Sobolev
from ._kernels.stein import Stein
from ._methods.auto.method import Auto
from ._methods.base import Method
from ._methods.baselines import Herding, StandardThinning, SteinThinning
from ._methods.compress import Compress, CompressPP
from ._methods.kernel_thinning import KernelThinning
from ._report.error_curve import ErrorCurve, error_curve
from ._report.report import report
from ._report.result import Report
from ._reweight import reweight
from ._serialisation.files import load, save
from ._summary.measure import Measure
from ._thin import thin
from ._two_sample.api import TwoSampleResult, two_sample_test
from ._weighted.methods import Recombination, RPCholesky

__all__ = [
    "IMQ",
    "Auto",
    "BSpline",
    "Compress",
    "CompressPP",
    "Coreset",
    "Energy",
    "ErrorCurve",
    "Estimate",
    "Estimates",
    "Gaussian",
    "Herding",
    "Kernel",
    "KernelThinning",
    "Laplace",
    "Matern",
    "Measure",
    "Method",
    "Prediction",
    "RPCholesky",
    "Radial",
    "Recombination",
    "Report",
    "Sensitivity",
    "Sinc",
    "Sobolev",
    "StandardThinning",
    "Stein",
    "SteinThinning",
    "Stream",
    "TwoSampleResult",
    "error_curve",
    "estimate",
    "fit_kernel",
    "integration_error_bound",
    "kernel_halve",
    "ksd",
    "kt_split",
    "kt_swap",
    "load",
    "median_heuristic",
    "mmd",
    "report",
    "reweight",
    "save",
    "self_balancing_walk",
    "thin",
    "thin_sampler",
    "two_sample_test",
]
