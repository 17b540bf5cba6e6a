"""Groups findings into incidents, decides how severe they are, and queues notifications about them.

`job` runs the whole sequence, so start there. Then follow a finding through these files:

1. `findings` converts it to the form that this package uses.
2. `grouping` adds it to an open incident, or opens a new one. Findings of different kinds share an
   incident if they are `stages` of one problem in the `same_run`, or if `regressions` traces a cohort's
   change to that incident's runs.
3. `impact` recounts the incident's figures, and `severity` turns them into a severity. `kinds` has the
   title and the usual severity of each kind of incident.
4. `outbox` queues a notification for each destination. The `alerts` package sends them.
5. `rate_limits` holds back incidents that are too many, and `floods` sends one summary in their place.
6. `resolution` ends the incident.

`traffic` counts each agent's runs, and `traffic_stops` opens an incident when steady traffic stops.
The API calls `actions` (acknowledge, close, silence) and `reads` (incidents as operators see them).
"""
