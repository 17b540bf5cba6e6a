"""A fleet that two teams share. Every value that a team sends or writes has the team's name in it."""

import json
import random
import re
from dataclasses import dataclass, field

from fleetlens_analytics.cohorts import wording
from fleetlens_core.clock import MINUTE, SECOND, rfc3339
from fleetlens_core.model.finding import Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries.findings import publish_findings
from testkit.api import api_client, every_item
from testkit.traces import Trace
from tests.support.fleet import Fleet

ACME, GLOBEX = TEAMS = "acme", "globex"
HELPDESK = "helpdesk"
"""An agent that serves both tenants, in a service and an environment that belong to neither."""
LOOPS = {ACME: 2, GLOBEX: 3}
"""How many of each tenant's helpdesk runs loop. They share one incident."""

# Each limited token's text, with its team and its limits.
TOKENS = {
    "by-tenant": (ACME, {"tenant": [ACME]}),
    "by-the-rest": (
        GLOBEX,
        {
            "agent": ["globex-agent", "globex-old"],
            "service": ["globex-service"],
            "environment": ["globex-env"],
        },
    ),
}
_JOBS = ("tracker", "variants", "sampler", "incidents")


def settings_for(directory):
    tokens = [{"name": "on call", "scopes": ["admin"], "file": directory / "unlimited"}]
    tokens += [
        {"name": f"{team} {text}", "scopes": ["admin"], "file": directory / text, "where": where}
        for text, (team, where) in TOKENS.items()
    ]
    for token in tokens:
        token["file"].write_text(token["file"].name)
    pagers = [
        {
            "name": f"{team}-pager",
            "type": "webhook",
            "url": "http://127.0.0.1/unsent",
            "agents": [f"{team}-*"],
        }
        for team in TEAMS
    ]
    return {
        "access": {"tokens": tokens},
        "alerts": {"destinations": pagers},
        "ceilings": {f"{team}-idle": {"llm_calls": 1000} for team in TEAMS},
    }


@dataclass
class Team:
    name: str
    runs: list = field(default_factory=list)
    """The runs of the team's own agent."""
    helpdesk_runs: list = field(default_factory=list)
    regression: str = ""
    """The id of the incident about the team's bad prompt."""
    ids: dict = field(default_factory=dict)
    """An id of each sort, by the name of the parameter that takes it."""


class TwoTeams(Fleet):
    def __init__(self, settings, store):
        super().__init__(settings, store, _JOBS)
        self.api = api_client(self, token="unlimited")
        self.teams = {name: Team(name) for name in TEAMS}
        self._rng = random.Random(1)

    def play(self):
        self.clock.move_to(self.clock.now() + 20 * MINUTE)
        self._release_a_bad_prompt()
        self._loop()
        self._share_a_trace()
        self.advance(400, every=200)
        for team in self.teams.values():
            self._respond(team)
        self.post(f"incidents/{self.shared_incident}/note", note="Both acme and globex are affected.")
        self.post("silences", duration="1h", kind="context_risk", note="For acme and globex.")
        return self

    def other_team(self, token):
        return next(name for name in TEAMS if name != TOKENS[token][0])

    def values_for(self, token):
        """The values to walk with: the team's own, and what it shares with the other team."""
        team = self.teams[TOKENS[token][0]]
        if team.name == ACME:
            shared = {"trace_id": [self.shared_trace.id], "incident_id": [self.shared_incident]}
            return {"team": [ACME], **team.ids, **shared, "span_id": sorted(self.own_spans[GLOBEX])[:1]}
        return {"team": [team.name], **team.ids}

    def marks_in(self, reply, name):
        """Return the team's name and ids that a reply has, and that were not in the request."""
        team = self.teams[name]
        ids = {each.id for each in (*team.runs, *team.helpdesk_runs)} | self.own_spans[name]
        ids |= {team.regression, *(each for listed in team.ids.values() for each in listed)}
        found = {*re.findall("[0-9a-f]{16,}", reply.text)} & ids | {*re.findall(name, reply.text.lower())}
        return {mark for mark in found if mark not in reply.request}

    def post(self, path, **body):
        reply = self.api.post(f"/api/v1/{path}", json=body)
        assert reply.is_success, reply.text
        return reply.json()

    def _trace(self, team, *, helpdesk=False, ago=60, version=1):
        owner = HELPDESK if helpdesk else team
        resource = {"deployment.environment.name": f"{owner}-env", "tenant.id": team, "cloud.region": team}
        agent, at = HELPDESK if helpdesk else f"{team}-agent", self.clock.now() - ago * SECOND
        trace = Trace(agent, service=f"{owner}-service", at=at, resource=resource, rng=self._rng)
        (self.teams[team].helpdesk_runs if helpdesk else self.teams[team].runs).append(trace)
        return self._ask(trace, team, version)

    def _ask(self, trace, team, version=1, **span):
        prompt = f"You answer for {team}. Be brief. Follow rule {version} of the {team} handbook."
        question = [{"role": "user", "parts": [{"type": "text", "content": f"A needle for {team}"}]}]
        attributes = {
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": prompt}]),
            "gen_ai.input.messages": json.dumps(question),
        }
        return trace.llm(model=f"{team}-model", text=f"The {team} answer", attributes=attributes, **span)

    def _end(self, trace, team, version=1, passed=True):
        labels = {
            "gen_ai.prompt.version": f"{team}-v{version}",
            "gen_ai.conversation.id": f"{team}-{trace.id[:6]}",
            "user.id": f"{team}-user",
        }
        return trace.root(labels, scores={f"{team}_success": float(passed), "success": float(passed)})

    def _release_a_bad_prompt(self):
        traces = [self._end(self._trace(team, helpdesk=True), team) for team in TEAMS for _ in range(6)]
        for team, runs in ((ACME, 10), (GLOBEX, 12)):
            for version, ago in [(1, 900)] * runs + [(2, 300)] * 3:
                trace = self._trace(team, ago=ago, version=version)
                traces.append(self._end(trace, team, version, passed=version == 1))
        self.send(*traces)
        publish_findings(self.store, [self._regression(ACME, GLOBEX), self._regression(GLOBEX, ACME)])

    def _regression(self, team, other):
        """A real scan needs hundreds of runs. This has the other team wherever a scan could name it."""
        example, onset = self.teams[team].runs[-1], self.clock.now() - 6 * MINUTE
        point = {
            "at": rfc3339(onset),
            "runs": 3,
            "observed": 0,
            "expected": 1,
            "low": 1,
            "high": 1,
            "fleet": 0.5,
        }
        run = self.run(example)
        finding = Finding(
            id=finding_id(Kind.COHORT_REGRESSION, team),
            kind=Kind.COHORT_REGRESSION,
            summary="",
            detected_at=self.clock.now(),
            onset=onset,
            evidence={
                **{
                    "observed": 0,
                    "expected": 1,
                    "effect": 1,
                    "runs": 3,
                    "baseline_runs": 34,
                    "also_moved": [],
                },
                "compared_with": {"prompt_version": [f"{other}-v1"]},
                "cannot_tell_from": [{"region": other}],
                "series": [point],
                "prompt_change": {"agent": HELPDESK, "edits": [{"removed": other, "added": team}]},
            },
            dimensions=run.dimensions,
            owners=run.owners,
            cohort={"prompt_version": f"{team}-v2"},
            metric="score:success",
            effect=1,
            session_share=0.25,
            examples=[example.id],
            controls=[self.teams[other].runs[0].id],
        )
        finding.summary = wording.summary(finding, None)
        return finding

    def _loop(self):
        traces = []
        for team in TEAMS:
            for helpdesk, runs in ((False, 1), (True, LOOPS[team])):
                for _ in range(runs):
                    trace = self._trace(team, helpdesk=helpdesk)
                    for _ in range(12):
                        tool = "lookup" if helpdesk else f"{team}-tool"
                        trace.llm(model=f"{team}-model").tool(tool, {"q": team}, f"nothing for {team}")
                    traces.append(self._end(trace, team))
        self.send(*traces)

    def _share_a_trace(self):
        """Acme's agent calls Globex's. Of Globex's two spans, only the upper one names its tenant."""
        self.shared_trace = caller = self._trace(ACME)
        caller.agent = "acme-router"
        self.teams[ACME].runs.remove(self._end(caller, ACME))
        resource = {"deployment.environment.name": "globex-env"}
        callee = Trace("globex-agent", service="globex-service", at=caller.started, resource=resource)
        callee.id, callee.root_id = caller.id, caller.root_id
        named = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": callee.agent,
            "tenant.id": GLOBEX,
        }
        callee.span("invoke_agent globex-agent", named)
        self._ask(callee, GLOBEX, parent=callee.last_id)
        self.own_spans = {
            team: {span.span_id.hex() for span in trace.spans}
            for team, trace in zip(TEAMS, (caller, callee), strict=True)
        }
        self.send(caller, callee)

    def _respond(self, team):
        name, run = team.name, team.runs[-1]
        incidents = every_item(self.api, "/api/v1/incidents")
        self.shared_incident = next(each["id"] for each in incidents if each["agent"] == HELPDESK)
        own = {each["kind"]: each["id"] for each in incidents if each["agent"] == f"{name}-agent"}
        findings = {
            each["kind"]: each["id"]
            for each in every_item(self.api, "/api/v1/findings", agent=f"{name}-agent")
        }
        self.post(f"incidents/{own['loop']}/note", note=f"Seen by {name}.")
        self.post(f"runs/{run.id}/score", label="bad", reason=f"Wrong for {name}.")
        self.post(f"traces/{run.id}/pin")
        team.ids = {
            "trace_id": [run.id],
            "span_id": [run.root_id],
            "incident_id": [own["loop"]],
            "finding_id": [findings["cohort_regression"]],
            "silence_id": [self.post(f"incidents/{own['loop']}/silence", duration="1h", note=name)["id"]],
            "session_id": [f"{name}-{run.id[:6]}"],
        }
        team.regression = own["cohort_regression"]
        token = next(text for text, (owner, _) in TOKENS.items() if owner == name)
        erasure = self.api.post(
            "/api/v1/erasures", json={"user_id": f"{name}-gone"}, headers={"Authorization": f"Bearer {token}"}
        )
        team.ids["erasure_id"] = [erasure.json()["id"]]
