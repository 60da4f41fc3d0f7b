site_name: SLM Lab
site_description: A reinforcement learning lab in Python
strict: true
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would load from another host. Pygments colours the code instead.
  navigation_depth: 2
extra_css: [site.css]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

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
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            filters: ["!^_"]

nav:
  - Contents: index.md
  - Tutorial:
      - getting-started.md
  - How-to guides:
      - python.md
      - from-sb3.md
      - environments.md
      - choosing.md
      - not-learning.md
      - sparse-rewards.md
      - callbacks.md
      - resuming.md
      - search.md
      - report.md
      - policies.md
      - extending.md
      - many-agents.md
      - games.md
      - datasets.md
      - evolution.md
      - unity.md
      - ecology.md
  - Explanations:
      - aeb-space.md
      - defaults.md
      - on-policy.md
      - off-policy.md
      - nets.md
      - tpg.md
      - neuroevolution.md
      - architecture.md
  - Reference:
      - specs.md
      - spec-reference.md
      - command-line.md
      - python-reference.md
      - runs.md
      - checkpoint-format.md
      - slm-lab-specs.md
      - benchmarks.md
