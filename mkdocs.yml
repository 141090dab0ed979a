# The manual as a site: `zensical serve` shows it, and `zensical build --strict` checks its links.
site_name: nanguard
site_description: Skip the NaN step before it kills a PyTorch run, and learn what caused it.
site_dir: build/site
use_directory_urls: false  # so that the built pages also open from disk

theme:
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            filters: ["!^_"]

validation:
  invalid_links: true
  invalid_link_anchors: true

nav:
  - Home: index.md
  - Guides:
      - quick-start.md
      - Recipes:
          - recipes/index.md
          - recipes/missing-values.md
          - recipes/float16-overflow.md
          - recipes/diverging-run.md
          - recipes/ctc-and-empty-labels.md
          - recipes/nan-in-backward.md
          - recipes/nan-in-validation.md
          - recipes/nan-in-generation.md
          - recipes/bad-reward.md
          - recipes/one-bad-rank.md
      - integrations.md
      - The launcher: launcher.md
      - Hugging Face: hugging-face.md
      - stable-baselines3.md
      - incidents.md
      - checking-data.md
      - every-job.md
      - troubleshooting.md
      - how-it-works.md
      - patches.md
  - Reference:
      - options.md
      - api.md
      - diagnosis.md
      - skip-or-zero.md
      - Repairs: repair.md
      - Recovery: recovery.md
      - spikes.md
      - spike-benchmark.md
      - many-ranks.md
      - performance.md
      - Stored formats: formats.md
      - Changelog: changelog.md
      - contributing.md
  - File tools:
      - checking-checkpoints.md
      - dataset-statistics.md
