name: qualify

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cache/pip
            ~/.cache/huggingface
          key: downloads-${{ hashFiles('models.toml') }}
          restore-keys: downloads-
      # A key is written only once, so each run saves its exports under a new one.
      - uses: actions/cache/restore@v5
        with:
          path: ~/.cache/qualify
          key: exports-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: exports-
      - name: Install
        run: |
          pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
          pip install '.[tensorrt]'
      - name: Qualify
        run: pytest -n auto --model modernbert
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          QUALIFY_CACHE_GB: "4"
      - uses: actions/cache/save@v5
        if: ${{ !cancelled() }}
        with:
          path: ~/.cache/qualify
          key: exports-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Publish JUnit
        if: ${{ !cancelled() }}
        uses: mikepenz/action-junit-report@v6
        with:
          report_paths: reports/*/junit.xml
          annotate_only: true
      - name: Keep JUnit
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: junit
          path: reports/*/junit.xml
          retention-days: 30
      # The bundle holds your samples and is as large as the model, so only a release uploads it.
      - name: Keep the bundle
        if: startsWith(github.ref, 'refs/tags/v')
        uses: actions/upload-artifact@v6
        with:
          name: bundle
          path: reports/modernbert/
          retention-days: 7

  # Register the Jetson as a self-hosted runner, with numpy for the system's Python.
  # Then set the repository variable JETSON_RUNNER to true. Do so only in a private repository:
  # a fork's pull request can rewrite this file, and so run its own code on that runner.
  replay:
    needs: gate
    if: vars.JETSON_RUNNER == 'true' && startsWith(github.ref, 'refs/tags/v')
    runs-on: [self-hosted, linux, ARM64]
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: bundle
          path: ${{ runner.temp }}/reports/modernbert
      - run: python3 "$RUNNER_TEMP/reports/modernbert/replay.pyz" --runtime tensorrt
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: device
          path: |
            ${{ runner.temp }}/reports/modernbert/device/signoff.json
            ${{ runner.temp }}/reports/modernbert/device/junit.xml
            ${{ runner.temp }}/reports/modernbert/device/*.engine
          retention-days: 7

  deploy:
    needs: replay
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v7
        with:
          name: bundle
          path: reports/modernbert
      - uses: actions/download-artifact@v7
        with:
          name: device
          path: reports/modernbert/device
      - name: Install what verify needs
        run: |
          pip install jinja2 numpy
          pip install --no-deps '.[tensorrt]'
      - name: Verify
        run: qualify verify reports/modernbert --model modernbert --require-device --engine reports/modernbert/device/model.engine
      - name: Deploy
        run: echo "Put the command that ships reports/modernbert/device/model.engine here."
