# The manual as a site. Build it with `zensical build --strict`, or browse it with `zensical serve`.
site_name: rlx-jax
site_description: Fast, drop-in ops for JAX and Flax

theme:
  font: false # The site then needs no network.
  features: [navigation.sections, content.code.copy]

markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, toc: { permalink: true }]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Tutorial: index.md
  - Using it:
      - Flax: flax.md
      - Fusion: fusion.md
      - Packed weights: packed-weights.md
      - Checking your model: compare.md
      - Dispatch and tuning: dispatch.md
      - Sharding and export: sharding.md
      - Custom kernels: custom-kernels.md
      - Command line: cli.md
  - Ops:
      - Overview: ops.md
      - Attention: attention.md
      - Layers: layers.md
      - Quantisation: quantization.md
      - Gaussian splats: splats.md
      - Positive-definite matrices: spd.md
      - Signals: signal.md
      - Compiled CPU kernels: cpu.md
      - GPUs and TPUs: gpu.md
  - Reference:
      - rlx_jax: api/rlx_jax.md
      - Flax layers: api/flax.md
      - Quantisation: api/quant.md
      - Splat scenes: api/splat.md
      - Positive-definite matrices: api/spd.md
      - Signals: api/signal.md
      - Kinds: kinds.md
      - Glossary: glossary.md
      - Benchmarks: benchmarks.md
      - Comparison: comparison.md
  - Contributing:
      - Architecture: architecture.md
      - Adding a kernel: adding-a-kernel.md
      - Tests and CI: testing.md
