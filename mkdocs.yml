site_name: plateau_jax
use_directory_urls: false
strict: true
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
hooks: [scripts/site_files.py] # it makes every path below relative to the repository's root
not_in_nav: "*.py.md"
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      execute: !ENV [RUN_NOTEBOOKS, true]
      allow_errors: false
      cache: false
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            members_order: source
            filters: ["!^_"]
            docstring_options: {warnings: false}
nav:
  - Home: README.md
  - Installing: BUILD.md
  - Tutorial: docs/tutorial.md
  - How to:
      - Diagnose or judge logs: docs/logs.md
      - Test your JAX model: docs/experiments.md
      - Test in your own loop: docs/loops.md
      - Search for a fix: docs/search.md
      - Read the lookup circuit: docs/circuit.md
      - Write a lever: docs/own_levers.md
      - Run on a cluster: docs/cluster.md
  - Notebooks:
      - notebooks/first_branch_test.ipynb
      - notebooks/diagnosing_a_plateau.ipynb
      - notebooks/your_own_task_and_lever.ipynb
  - Explanation:
      - The method: docs/method.md
      - The statistics: docs/statistics.md
  - Reference:
      - Commands and settings: docs/usage.md
      - Levers: docs/levers.md
      - Presets: docs/presets.md
      - Log files: docs/log_files.md
      - The run folder: docs/run_folder.md
      - Python API: docs/api.md
      - Performance: docs/performance.md
      - Reproducing the post: docs/reproduction.md
      - Changelog: CHANGELOG.md
  - Developing:
      - Contributing: CONTRIBUTING.md
      - Design: docs/design.md
