# `pre-commit install` makes each commit run the same checks as CI. The script installs its own tools into .venv.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, clang-format, C++ warnings, cython-lint, mypy and stubtest
        entry: ci/lint
        language: script
        pass_filenames: false
        files: \.(py|pyx|pxd|ipynb|cpp|hpp|h|def|toml)$
