site_name: graftwork
site_description: Fine-tune embedding, speech and chat models with PyTorch
strict: true
use_directory_urls: false

theme:
  name: material
  font: false # no requests to other hosts
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: teal }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal }

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [kernel/src, plugins/*/src, contrib/*/src]
          options:
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]

nav:
  - Home: index.md
  - install.md
  - Tutorials:
      - tutorials/search.md
      - tutorials/voice.md
      - tutorials/chat.md
      - tutorials/lightning.md
      - plugin-tutorial.md
  - How-to guides:
      - Any task: [training.md, configuration.md, data.md, gpu.md, reliability.md, report.md, sweep.md, serve.md]
      - Search: [retrieval.md, retrieval-data.md, search.md, rerank.md, static.md]
      - Speech: [voices.md, cut.md, speech-data.md, matcha.md, text2semantic.md, speech-lm.md]
      - Other models: [chat.md, lightning.md, tabular.md, recipes.md]
  - Reference:
      - settings.md
      - api.md
      - plugin-reference.md
      - language-models.md
      - layers.md
      - performance.md
  - Design:
      - architecture.md
