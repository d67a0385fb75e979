site_name: hdline
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
nav:
  - Getting started: index.md
  - The model and its units: model.md
  - When the prediction holds: trust.md
  - Predict and simulate: engines.md
  - Problems, losses and rules: catalogue.md
  - Optimisers: optimisers.md
  - Real data: data.md
  - Tuning: tuning.md
  - Sweeps and clusters: sweeps.md
  - Your own optimiser, rule or loss: extending.md
  - Configs and files: command.md
  - Gallery: gallery.md
  - Performance: performance.md
  - How the code is laid out: internals.md
  - API reference: api.md
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.arithmatex: { generic: true }
  - toc: { permalink: true }
hooks: [docs/mathml.py]
exclude_docs: |
  mathml.py
  __pycache__/
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
