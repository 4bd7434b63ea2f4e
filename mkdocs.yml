# `make docs` builds the manual into site/, and `make docs-serve` shows it.
site_name: Embodia
site_description: From robot recordings to a fine-tuned, evaluated policy.
dev_addr: 127.0.0.1:8001  # 8000 is the port of `embodia serve`

theme:
  name: material
  font: false  # so that the pages ask no other host for anything
  icon:
    logo: material/robot-industrial
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
extra_css: [stylesheets/manual.css]

hooks: [scripts/linked_files.py, scripts/search_weights.py]
plugins:
  - search:
      separator: '[\s\-.,:=()/`]+'  # so that `lr` finds `optimizer.lr`

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      # Headings get the same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - guides/install.md
      - tutorial.md
      - concepts.md
  - Guides:
      - Bring in your data:
          - guides/data.md
          - guides/lerobot.md
          - guides/ros.md
          - guides/folders.md
          - guides/video.md
          - guides/ingest-again.md
          - guides/storage.md
      - Check and curate it:
          - guides/inspect.md
          - guides/curating.md
          - guides/subtasks.md
      - Make more data:
          - guides/recording.md
          - guides/augment.md
          - guides/imagine.md
      - Train:
          - guides/training.md
          - guides/planning.md
          - guides/speed-and-memory.md
          - guides/gpu-check.md
          - guides/clusters.md
          - guides/reinforcement.md
      - Train other models:
          - guides/policies.md
          - guides/rdt.md
          - guides/groot-n15.md
          - guides/planner.md
      - Evaluate:
          - guides/choosing.md
          - guides/evaluation.md
          - guides/trials.md
          - guides/reproduce-libero.md
      - Simulators:
          - guides/maniskill.md
          - guides/libero.md
          - guides/gymnasium.md
          - guides/isaac-lab.md
          - guides/robotwin.md
      - Deploy:
          - guides/driving.md
          - guides/fast-sampling.md
          - guides/serving.md
          - guides/clients.md
          - guides/long-tasks.md
          - guides/export.md
      - Automate and track:
          - guides/pipelines.md
          - guides/lineage.md
  - Reference:
      - reference/index.md
      - reference/commands.md
      - reference/python.md
      - Keys:
          - reference/recipe-keys.md
          - reference/card-keys.md
          - reference/suite-keys.md
          - reference/pipeline-keys.md
          - reference/robot-keys.md
          - reference/planner-keys.md
          - reference/augment-keys.md
      - Formats:
          - reference/sources.md
          - reference/embodiments.md
          - reference/formats.md
          - reference/protocol.md
      - Figures and limits:
          - reference/benchmarks.md
          - reference/limits.md
          - reference/untested.md
  - Troubleshooting: troubleshooting.md
  - Contributing:
      - contributing/architecture.md
      - contributing/testing.md
      - contributing/plugins.md
      - reference/plugin-types.md
