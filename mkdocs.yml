site_name: jaxsvm
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
nav:
  - index.md
  - tutorial.md
  - Guide:
      - fitting.md
      - kernels.md
      - derivatives.md
      - model-search.md
      - scikit-learn.md
      - scale.md
      - plots.md
      - model-files.md
  - Without code:
      - command-line.md
      - data-files.md
  - api.md
  - speed.md
  - Inside:
      - architecture.md
      - solver.md
      - reference.md
      - testing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
