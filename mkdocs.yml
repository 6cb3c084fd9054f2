site_name: envherd
site_description: Parallel workers for reinforcement learning that start anywhere and say what went wrong
site_dir: build/site
use_directory_urls: false  # so that the pages also open as files

theme:
  name: material
  font: false  # no requests to a font service
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal

nav:
  - Tutorial: index.md
  - Which class to use: choosing.md
  - How-to:
      - Moving from another library: migrating.md
      - Your own trainer: trainers.md
      - Vector envs: vector-envs.md
      - Collecting rollouts: collector.md
      - Masks, curricula and self-play: algorithms.md
      - Trying actions on a copy: branching.md
      - Seeds: seeds.md
      - Recovering from failures: recovery.md
      - Debugging: debugging.md
      - One policy on many tasks: suites.md
      - Tasks and populations: populations.md
      - Actors and a learner: actors.md
      - Envs under asyncio: asyncio.md
      - PettingZoo: pettingzoo.md
      - Simulators: simulators.md
      - An env in another Python: external.md
      - Unity: unity.md
      - Clusters: cluster.md
      - Troubleshooting: troubleshooting.md
  - Reference:
      - Classes and functions: api.md
      - Options and rules: reference.md
      - Command line: command-line.md
      - File formats: formats.md
      - Platforms: platforms.md
  - Explanation:
      - What a worker inherits: inheriting.md
      - Performance: performance.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.snippets:
      check_paths: true
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            inherited_members: true
            filters: ["!^_"]
            docstring_section_style: list
