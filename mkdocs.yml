# Zensical builds the site from this file: `zensical serve`, or `zensical build --strict`.
site_name: keras-capsules
site_description: Capsule networks for Keras 3
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

extra_css: [tables.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [tools/griffe_docstrings.py]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Start: index.md
  - Tutorials:
      - tutorials/photos.md
      - tutorials/study.md
      - tutorials/turning.md
      - tutorials/scene.md
      - tutorials/routing.md
      - tutorials/gpu.md
  - How to:
      - data.md
      - splits.md
      - signals.md
      - training.md
      - backbones.md
      - trained.md
      - evaluation.md
      - studies.md
      - pictures.md
      - tuning.md
      - export.md
      - devices.md
      - models.md
      - layers.md
      - extending.md
      - migrating.md
  - Concepts and evidence:
      - concepts.md
      - routings.md
      - maths.md
      - results.md
      - performance.md
  - Reference:
      - api.md
      - reference/models.md
      - reference/layers.md
      - reference/routing.md
      - reference/ops.md
      - reference/losses.md
      - reference/metrics.md
      - reference/optimizers.md
      - reference/data.md
      - reference/training.md
      - reference/evaluation.md
      - reference/tuning.md
      - reference/export.md
      - reference/plotting.md
