# The hooks use the tools that `./run setup` has pinned. Turn them on with `.venv/bin/pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: imports
        name: the order of imports between packages
        entry: .venv/bin/lint-imports
        language: system
        files: /src/.*\.py$
        pass_filenames: false
      - id: stored-formats
        name: samples of stored formats are never changed
        entry: git diff --cached --exit-code --name-only --diff-filter=MD -- tests/formats
        language: system
        always_run: true
        pass_filenames: false
