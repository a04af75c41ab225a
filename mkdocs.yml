site_name: jaxmle
theme: readthedocs
nav:
  - index.md
  - tutorial.md
  - models.md
  - likelihoods.md
  - distributions.md
  - results.md
  - plots.md
  - troubleshooting.md
  - intervals.md
  - goodness.md
  - inference.md
  - limits.md
  - batches.md
  - latent.md
  - shared.md
  - differentiation.md
  - recipes.md
  - migrating.md
  - method.md
  - accuracy.md
  - performance.md
  - architecture.md
  - reference.md
hooks:
  - docs/gallery.py  # adds the notebooks to the navigation
exclude_docs: |
  *.py
  __pycache__/
plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      execute: false
      cache: false
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/doctests.py]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            heading_level: 3
            filters: ["!^_"]
            docstring_options:
              warn_unknown_params: false
