# Prometheus alert rules for a nightly refresh. Add this file to `rule_files`, and give the run a `metrics.file` that
# ends in .prom, in the folder of node_exporter's --collector.textfile.directory.
groups:
  - name: tokenmill
    rules:
      # Exit code 75 means that the previous run was still going, which the second rule watches.
      - alert: TokenmillRefreshFailed
        expr: tokenmill_exit_code != 0 and tokenmill_exit_code != 75
        labels:
          severity: warning
        annotations:
          summary: "The refresh of {{ $labels.output }} exited with code {{ $value }}."
          description: "Readers still get the last snapshot. After code 6, open stopped.html in the output."

      # No run has ended for 26 hours, or runs have been turned away for that long, or the file is gone.
      - alert: TokenmillRefreshOverdue
        expr: >-
          time() - tokenmill_last_run_timestamp_seconds > 26 * 3600
          or (tokenmill_exit_code == 75 and tokenmill_exit_code offset 26h == 75)
          or absent(tokenmill_last_run_timestamp_seconds)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The refresh of {{ $labels.output }} is overdue."
          description: "Check the schedule, and whether a run hangs or was killed."
