# These hooks use the tools of the active environment, so they agree with CI's lint stage:
#
#     pip install -e ".[test,lint,examples]" && pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: pyright
        name: pyright
        entry: pyright
        language: system
        files: ^(rlx_jax|examples|benchmarks)/.*\.py$
        require_serial: true
      - id: import-contract
        name: import contract
        entry: lint-imports
        language: system
        files: ^(rlx_jax/.*\.py|pyproject\.toml)$
        pass_filenames: false
