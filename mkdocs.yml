site_name: ovdu
strict: true
use_directory_urls: false  # so that the built site opens from the disk
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
theme:
  name: mkdocs
  highlightjs: false  # it would be loaded from another site
extra_css: [site.css]
markdown_extensions:
  - l2m4m:LaTeX2MathMLExtension  # equations become MathML, which browsers draw without a script
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - How to:
      - how-to/sort.md
      - how-to/correct.md
      - how-to/serve.md
      - how-to/hand-over.md
      - how-to/generative.md
      - how-to/sweeps.md
      - how-to/reproduce.md
      - how-to/add-a-method.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/data.md
      - reference/models.md
      - reference/runs.md
      - reference/verdict.md
      - reference/audit.md
      - reference/architecture.md
      - glossary.md
      - CHANGELOG.md
  - Methods and results:
      - methods/gate.md
      - methods/gate-results.md
      - methods/distil.md
      - methods/tms.md
      - methods/tms-results.md
      - methods/performance.md
