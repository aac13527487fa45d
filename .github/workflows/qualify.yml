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

  # Register a self-hosted runner whose user reaches the Jetsons with an ssh key. Then set the
  # repository variable JETSON_DEVICES to their ssh destinations, such as nano,agx. Do so only in a
  # private repository: a fork's pull request can rewrite this file, and so run its own code there.
  replay:
    needs: gate
    if: vars.JETSON_DEVICES != '' && startsWith(github.ref, 'refs/tags/v')
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v7
        with:
          name: bundle
          path: reports/modernbert
      - name: Install what the replay needs here
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install filelock jinja2 numpy
          "$RUNNER_TEMP/venv/bin/pip" install --no-deps '.[tensorrt]'
      - name: Replay
        run: |
          "$RUNNER_TEMP/venv/bin/qualify" replay reports/modernbert --runtime tensorrt --device "$DEVICES"
        env:
          DEVICES: ${{ vars.JETSON_DEVICES }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: device
          path: reports/modernbert/device/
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
        run: qualify verify reports/modernbert --model modernbert --require-device
      - name: Deploy
        run: echo "Put the command that ships each reports/modernbert/device/MODULE/model.engine here."
