site_name: mixred_jax
site_description: Fast, exact, differentiable mixture reduction in JAX
nav:
  - index.md
  - concepts.md
  - divergences.md
  - choosing.md
  - transport.md
  - classic.md
  - fitting.md
  - fusion.md
  - gradients.md
  - precision.md
  - scaling.md
  - integrations.md
  - command-line.md
  - files.md
  - plots.md
  - extending.md
  - performance.md
  - speed-of-verbs.md
  - api.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            show_bases: false
            heading_level: 3
            members_order: source
            separate_signature: true
