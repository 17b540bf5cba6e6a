"""What is known about a run besides its counts, and the attributes that it is read from."""

# Cohorts are made of these. Each maps to its attributes, best first. Those with none come from the
# dialects, because every convention spells them differently.
BUILT_IN_DIMENSIONS: dict[str, tuple[str, ...]] = {
    "agent": (),
    "agent_version": ("gen_ai.agent.version",),
    "service": ("service.name",),
    "service_version": ("service.version",),
    "environment": ("deployment.environment.name", "deployment.environment"),
    "model": (),
    "response_model": (),
    "provider": (),
    "prompt_name": ("gen_ai.prompt.name",),
    "prompt_version": ("gen_ai.prompt.version",),
    "region": ("cloud.region",),
    "tenant": ("tenant.id",),
    "task_category": ("task.category",),
    "node": ("k8s.node.name",),
    "commit": ("vcs.ref.head.revision", "git.commit.sha", "commit"),
    "checkpoint": ("model.checkpoint", "checkpoint"),
}

# Recorded for each run, to join or explain runs, but never scanned as cohorts.
LABELS: dict[str, tuple[str, ...]] = {
    "task_id": ("task.id",),
    "message_id": ("messaging.message.id",),
    "dataset_split": ("dataset.split",),
    "dataset_hash": ("dataset.hash",),
    "dirty": ("vcs.dirty", "git.dirty"),
    "environment_version": ("environment.version",),
    "grader_version": ("grader.version",),
}
