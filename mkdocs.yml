site_name: trainhooks
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
# This adds the README and the files that pages link to, and takes the order of the pages from the README.
hooks: [docs/repository_pages.py]
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: public
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            # The signatures give the types, and a docstring may describe only some of the arguments.
            docstring_options: {warn_missing_types: false, warn_unknown_params: true}
