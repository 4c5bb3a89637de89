site_name: jaxmps
site_dir: build/site
theme: readthedocs
hooks: [docs/hooks.py]
exclude_docs: "*.py"

nav:
  - Home: index.md
  - Getting started: [install.md, tour.md, gradients.md, examples.md]
  - Apple's classes: [mps.md, porting-from-mps.md]
  - Models: [accelerate.md, recipes.md, frameworks.md, sharding.md]
  - Operations:
      [norms.md, row-norms.md, activations.md, losses.md, cross-entropy.md, depthwise.md,
       resizing.md, arithmetic.md, custom-kernels.md]
  - Running:
      [backends.md, apple.md, performance.md, benchmark-results.md, troubleshooting.md, CHANGELOG.md]
  - API reference: [api/functions.md, api/layers.md, api/mps.md]
  - Developing: [CONTRIBUTING.md, architecture.md, adding-an-operation.md, writing-kernels.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions: [attr_list, pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 88
            filters: ["!^_", "^__call__$"]
