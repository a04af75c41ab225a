site_name: jaxmle
theme: readthedocs
nav:
  - index.md
  - models.md
  - likelihoods.md
  - results.md
  - troubleshooting.md
  - intervals.md
  - goodness.md
  - inference.md
  - limits.md
  - batches.md
  - differentiation.md
  - migrating.md
  - method.md
  - accuracy.md
  - performance.md
  - architecture.md
  - reference.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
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
