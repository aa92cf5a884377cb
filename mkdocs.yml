site_name: worldgauge
site_description: "Evaluate world models: how far one can be trusted, and why it fails."
site_dir: build/site
use_directory_urls: false  # so that it opens from a folder, with no server
exclude_docs: "*.py"
hooks: [docs/hooks.py]  # the home page, the API reference and the navigation
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options: {warnings: false}
