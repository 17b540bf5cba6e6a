"""Everything that Fleetlens learns about agents, services and models from earlier runs.

Read `learner.py` first, and then `job.py`, which runs the learners. Each learner has one file: `norms.py`,
`entry_points.py`, `visible_work.py`, `tool_habits.py`, `overflow_history.py`, `model_limits.py` and
`service_agents.py`. Learners store their results in the `learned` table, and detectors read them from a
snapshot of that table.

`budgets.py` is not a learner. It estimates a run's needs when the API asks for them.
"""
