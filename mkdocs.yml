site_name: fmgnn-fast
site_dir: build/site
use_directory_urls: false  # so that the pages also open from disk
theme: readthedocs

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            show_root_heading: true
            show_bases: false
            show_source: false

nav:
  - index.md
  - Library:
      - ops.md
      - lorentz.md
      - nn.md
      - vision.md
      - geoopt.md
      - optim.md
      - distributed.md
      - search.md
      - api.md
      - porting.md
  - Commands:
      - files.md
      - labels.md
      - whole-graphs.md
      - training.md
      - accuracy.md
      - embed.md
      - knowledge-graphs.md
      - scale.md
  - Figures:
      - performance.md
      - results.md
      - rivals.md
  - Details:
      - formulas.md
      - numerics.md
      - limits.md
      - gpu.md
      - triton.md
      - ptx.md
