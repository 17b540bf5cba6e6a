"""Works out the dimension `prompt_variant` from each agent's system prompts and tool definitions.

A *template* is one prompt's constant text, with *placeholders* for the parts that vary. A *role* is a job
that a prompt does, such as writer or critic. A *variant* is a set of templates, one for each role.

1. `templates.py` learns a template from texts, and matches a text against one.
2. `samples.py` holds a run and its prompts, and the test for "this is new".
3. `first_template.py` learns a role's first template.
4. `edits.py` finds how a prompt differs from a template. `edges.py` finds text that was added next to a
   placeholder, where it would pass as part of the placeholder's value.
5. `learner.py` decides, for one agent, whether an unknown prompt is an edit or a placeholder's new value.
6. `catalogue.py` turns a run's templates into a variant, within the limits.
7. `job.py` connects them to the store, and `questions.py` selects its runs. `presumption.py` lets the tracker
   answer for the commonest prompts itself. `changes.py` adds the diff to a finding.
8. `erasure.py` removes the templates whose text only erased traces had.
"""
