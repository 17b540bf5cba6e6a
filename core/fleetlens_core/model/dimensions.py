"""The names of a run's dimensions and labels, and the general attributes that each is read from.

Attributes are listed in order of priority. The conventions add each vendor's own attributes after these.
"""

# Runs are grouped into cohorts by these. A dimension with no attributes here is read only by the conventions.
BUILT_IN_DIMENSIONS: dict[str, tuple[str, ...]] = {
    "agent": (),
    "agent_version": (),
    "service": ("service.name",),
    "service_version": ("service.version",),
    "environment": ("deployment.environment.name", "deployment.environment"),
    "model": (),
    "response_model": (),
    "provider": (),
    "prompt_name": (),
    "prompt_version": (),
    "prompt_variant": (),  # no attribute holds this: Fleetlens works it out from the prompts
    "region": ("cloud.region",),
    "tenant": ("tenant.id",),
    "task_category": ("task.category",),
    "node": ("k8s.node.name",),
    "commit": ("vcs.ref.head.revision", "git.commit.sha", "commit"),
    "checkpoint": ("model.checkpoint", "checkpoint"),
}

# A new value of one of these, or of a dimension whose name ends in `version`, can change what an agent does.
# If several arrive together, a drift finding names the first.
RELEASE_DIMENSIONS = ("model", "checkpoint", "commit", "response_model", "provider", "prompt_variant")

SENT_FROM = "fleetlens.source"
"""The attribute and the label with which `fleetlens send` marks old traces."""

SENDER_AGENT = "fleetlens.sender.agent"
"""The attribute and the label for the one agent that a sender's token allows. It never renames a run."""

# Labels are recorded to match runs with each other or to explain them. They never define a cohort.
LABELS: dict[str, tuple[str, ...]] = {
    "task_id": ("task.id",),
    "message_id": ("messaging.message.id",),
    "dataset_split": ("dataset.split",),
    "dataset_hash": ("dataset.hash",),
    "dirty": ("vcs.dirty", "git.dirty"),
    "environment_version": ("environment.version",),
    "grader_version": ("grader.version",),
    SENT_FROM: (SENT_FROM,),
    SENDER_AGENT: (SENDER_AGENT,),
}
