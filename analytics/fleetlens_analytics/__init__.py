"""From steps to alerts: runs, detectors, statistics, incidents and notifiers.

Start with `pipeline.py`, which lists every job. Then follow the data in this order:

1. `tracker/` reads new steps, and decides when each trace is summarised again.
2. `runs/` turns one trace's steps into its summary, and `symptoms/` adds the signs that it went badly.
3. `detectors/` finds problems, such as loops, and describes each in a finding. The detectors compare runs
   with what `baselines/` has learned from earlier runs.
4. `variants/` works out each run's prompt variant, and `judges/` has a model score a sample of the runs.
5. `cohorts/` compares groups of runs, and finds those that have changed. It uses `statistics/`.
6. `incidents/` groups findings into incidents, and queues notifications.
7. `alerts/` sends the notifications.
8. `sampling/` decides which traces are kept, and forwards them.

The other packages can be read in any order. `coverage/` reports what the spans do not show, `erasure/`
deletes traces on request, `leases/` shares the work among replicas, `new_runs/` brings new summaries to the
leader's jobs, and `health/` watches Fleetlens itself.

This package is internal. The supported interfaces are the command, the settings, the routes and the views.
"""
