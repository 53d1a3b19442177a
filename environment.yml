name: vfl-repro
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  # The rest comes through pip: conda-forge's wandb is too old for wandb-workspaces.
  - pip:
      - --constraint constraints.txt
      - --editable .
