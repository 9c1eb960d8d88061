# Copy to .github/workflows/. It expects tacticopt.toml, a requirements.txt with tacticopt and the
# TensorRT that you serve with, and the label of a GPU runner in the variable GPU_RUNNER.
name: Rebuild engines

on:
  schedule:
    - cron: "0 1 * * *"
  workflow_dispatch:

permissions:
  contents: read

# Two runs at once would each save a store without the other's work.
concurrency: rebuild-engines

jobs:
  rebuild:
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt

      - name: Restore the store
        uses: actions/cache/restore@v4
        with:
          path: engines
          key: engines-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: engines-

      - name: Rebuild
        timeout-minutes: 330
        run: tacticopt rebuild tacticopt.toml --store engines --improve --budget 4h --reports reports

      - name: Summarize
        id: summary
        if: ${{ !cancelled() && hashFiles('reports/result.json') != '' }}
        run: |
          cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
          python - >> "$GITHUB_OUTPUT" <<'END'
          import json
          night = json.load(open("reports/result.json"))
          print("promoted=" + " ".join({m["name"] for m in night["models"] if m["changed"]}))
          END

      - name: Export what changed
        if: ${{ !cancelled() && steps.summary.outputs.promoted != '' }}
        env:
          NAMES: ${{ steps.summary.outputs.promoted }}
        run: echo "$NAMES" | xargs tacticopt export --store engines --output reports/engines.zip

      - name: Prune
        if: ${{ !cancelled() }}
        run: tacticopt prune --store engines --max-size 8GiB

      # Also after a failure: the other models' engines and the finished trials are worth keeping.
      - name: Save the store
        if: ${{ always() }}
        uses: actions/cache/save@v4
        with:
          path: engines
          key: engines-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: rebuild
          path: reports
