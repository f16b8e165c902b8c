site_name: jax_kt
site_dir: build/site
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Pass in a sample:
      - blackjax.md
      - samplers.md
      - input.md
      - weights.md
      - scores.md
  - Choose the draws:
      - choosing.md
      - kernels.md
      - methods.md
      - reweighting.md
  - Check and estimate:
      - report.md
      - saving.md
      - estimate.md
      - adaptive.md
      - two-sample.md
  - JAX and large samples:
      - transformations.md
      - gradients.md
      - streams.md
      - scale.md
  - Reference:
      - extending.md
      - migrating.md
      - internals.md
      - benchmarks.md
      - experiments.md
      - api.md
