# pip install pre-commit && pre-commit install
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
      - id: no-checkpoints
        name: no checkpoints
        entry: Checkpoints are too large for git. Keep them under runs/, which it ignores.
        language: fail
        files: \.(pt|pth|ckpt)$
