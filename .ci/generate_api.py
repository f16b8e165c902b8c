"""Write docs/api.md from the signatures and docstrings, and fail if that changed the file."""

import sys
import textwrap
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
OUTPUT_PATH = ROOT / "docs" / "api.md"
MAX_LINE_LENGTH = 100
HEADER = """# API reference

Every name is an attribute of `jax_kt`, which the manual imports as `kt`. An annotation such as
`Float[Array, "n d"]` is a floating-point array of shape (n, d).

This page is generated from the docstrings by `python .ci/task.py docs`."""
# The public names and the members that are documented, in the order of the page.
SECTIONS = {
    "Thinning": """
        thin Coreset Coreset.take Coreset.variables Stream Stream.update Stream.finish
        thin_sampler reweight save load""",
    "Estimating": """
        estimate Estimates Estimates.mean Estimates.sd Estimates.r_squared Estimates.quantile
        Estimates.exceeds Estimates.suggest_indices Estimates.predict_values
        Estimates.compute_sensitivity Estimates.plot Estimate Estimate.interval Prediction
        Sensitivity""",
    "Measuring": """
        report Report Report.worth Report.effective_size Report.plot error_curve ErrorCurve
        ErrorCurve.plot mmd ksd two_sample_test TwoSampleResult""",
    "Methods": """
        Auto KernelThinning Compress CompressPP Herding SteinThinning StandardThinning
        Recombination RPCholesky Method Method.__call__ Method.weigh Method.check_scale
        Measure Measure.masses Measure.embedding""",
    "Kernels": """
        Gaussian Laplace Matern IMQ BSpline Sinc Sobolev Energy Stein Kernel Kernel.__call__
        Kernel.shift_invariant Kernel.power Kernel.root Kernel.plus Radial Radial.profile
        Radial.smooth fit_kernel median_heuristic""",
    "Building blocks": """
        kernel_halve kt_split kt_swap self_balancing_walk integration_error_bound""",
}
# Users receive instances of these classes, and do not call their constructors.
RESULT_CLASSES = {"Estimates", "Estimate", "Prediction", "Sensitivity", "Report", "ErrorCurve"}


def format_parameter(parameter: griffe.Parameter) -> str:
    prefix = "**" if parameter.kind is griffe.ParameterKind.var_keyword else ""
    text = f"{prefix}{parameter.name}: {parameter.annotation}"
    # A private default is a sentinel for a required argument.
    if prefix or parameter.default is None or str(parameter.default).startswith("_"):
        return text
    return f"{text} = {parameter.default}"


def format_signature(name: str, member: griffe.Alias) -> str:
    parameters = []
    for parameter in member.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parameters:
            parameters.append("*")
        if parameter.name != "self":
            parameters.append(format_parameter(parameter))
    returns = f" -> {member.returns}" if member.is_function else ""
    signature = f"{name}({', '.join(parameters)}){returns}"
    if len(signature) > MAX_LINE_LENGTH:
        lines = "".join(f"    {parameter},\n" for parameter in parameters)
        signature = f"{name}(\n{lines}){returns}"
    return f"```text\n{signature}\n```"


def format_section(section: griffe.DocstringSection) -> str:
    if section.kind is griffe.DocstringSectionKind.text:
        return section.value
    lines = [f"{section.kind.value.capitalize()}:", ""]
    for item in section.value:
        # An exception or a return value has a type, but no name.
        label = getattr(item, "name", "") or item.annotation
        lines.append(f"- `{label}`: {textwrap.indent(item.description, '  ').lstrip()}")
    return "\n".join(lines)


def format_entry(package: griffe.Module, name: str) -> str:
    member = package[name]
    paragraphs = [f"{'####' if '.' in name else '###'} `{name}`"]
    has_constructor = member.is_class and "__init__" in member.all_members
    if member.is_function or (has_constructor and name not in RESULT_CLASSES):
        paragraphs.append(format_signature(name, member))
    paragraphs += map(format_section, member.docstring.parsed)
    return "\n\n".join(paragraphs)


def build_page() -> str:
    package = griffe.load("jax_kt", search_paths=[ROOT], docstring_parser="google")
    paragraphs = [HEADER]
    for title, names in SECTIONS.items():
        paragraphs.append(f"## {title}")
        paragraphs += [format_entry(package, name) for name in names.split()]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    page = build_page()
    if page != OUTPUT_PATH.read_text("utf-8"):
        OUTPUT_PATH.write_text(page, "utf-8")
        sys.exit(f"{OUTPUT_PATH} was out of date and has been rewritten. Commit it.")
