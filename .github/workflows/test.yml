name: test
on: [push, pull_request, workflow_dispatch]
permissions:
  contents: read

jobs:
  # What a user does first, on each system: one install command, and then training.
  install:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install torch --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu
      - run: pip install ./plugins/retrieval ./plugins/matcha --constraint constraints.txt
      - run: graftwork install lora
      - run: graftwork doctor
      - run: graftwork demo retrieval adapter=lora device=cpu train.steps=2 task.max_length=32
      - run: graftwork demo matcha --out voice device=cpu train.steps=2 train.processes=2
      - run: graftwork resume voice train.steps=4

  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The whole suite needs Linux: it has a pretend GPU, DeepSpeed, and tests that send POSIX signals.
      - run: python run ${{ runner.os == 'Linux' && 'test' || 'test tests/kernel/test_loop.py tests/kernel/test_outputs.py tests/test_formats.py' }}
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
