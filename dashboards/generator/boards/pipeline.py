from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.builders import prometheus, stat, timeseries
from grafana_foundation_sdk.models.dashboard import Dashboard, VariableRefresh

from dashboards.generator.frame import board
from dashboards.generator.panels import chart, number
from dashboards.generator.sources import PROMETHEUS
from dashboards.generator.variables import several


def dashboard() -> Dashboard:
    variables = [
        build.DatasourceVariable("prometheus").label("Prometheus").type("prometheus"),
        # "All" lists only Fleetlens's jobs, because other programs also export process_* metrics.
        _label("job", "fleetlens_spans_total"),
        _label("instance", 'fleetlens_spans_total{job=~"$job"}').all_value(".*"),
    ]
    description = "Whether Fleetlens itself is keeping up."
    return board("pipeline", "Pipeline health", description, [*_now(), *_charts()], variables, filtered=False)


def _now() -> list[stat.Panel]:
    return [
        _stat("Spans received", "Per second.", "short", _rate("fleetlens_spans_total", 'stage="received"')),
        _stat("Longest lag", "The highest lag of any stage.", "s", f"max({_of('fleetlens_lag_seconds')})"),
        _stat("Spool", "Bytes queued on disk.", "bytes", f"sum({_of('fleetlens_spool_bytes')})"),
        _stat("Open traces", "Waiting for spans.", "short", f"sum({_of('fleetlens_open_traces')})"),
        _stat(
            "Spans refused or set aside",
            "The total in the time range. A sender may have retried a refused span.",
            "short",
            "sum(increase({}[$__range]))".format(_of("fleetlens_spans_total", 'stage=~"refused|set_aside"')),
        ).decimals(0),
        _stat(
            "Stale settings",
            "Processes that could not reload their settings file.",
            "short",
            f"sum({_of('fleetlens_settings_reload_failed')})",
        ),
    ]


def _charts() -> list[timeseries.Panel]:
    succeeded = _of("fleetlens_job_success_timestamp_seconds")
    return [
        _rates("Spans by stage", "Received and stored should match.", "fleetlens_spans_total", "stage"),
        _rates("OTLP requests", "By response.", "fleetlens_otlp_requests_total", "outcome"),
        _rates("Kept traces", "By reason.", "fleetlens_kept_traces_total", "reason"),
        _chart(
            "Lag",
            "The age of the oldest work that each stage has not yet done.",
            "s",
            {"{{stage}}": f"max by (stage) ({_of('fleetlens_lag_seconds')})"},
        ),
        _chart(
            "Spool by process",
            "At spool.max_bytes a collector refuses requests.",
            "bytes",
            {"{{instance}} {{state}}": f"sum by (instance, state) ({_of('fleetlens_spool_bytes')})"},
        ),
        _chart(
            "Time since a job last succeeded",
            "A line that keeps rising means that the job is stuck or failing.",
            "s",
            {"{{stage}}": f"max by (stage) (time() - {succeeded})"},
        ),
        _rates("Job failures", "Failed work is retried.", "fleetlens_job_failures_total", "stage"),
        _rates(
            "Alert deliveries",
            "Requests to alert destinations.",
            "fleetlens_delivery_attempts_total",
            "destination, result",
        ),
        _chart(
            "Forwarding trouble",
            "Per second. Failed requests are retried. Rejected spans are not.",
            "short",
            {
                "{{destination}} failed requests": _rate(
                    "fleetlens_forwarding_failures_total", by="destination"
                ),
                "{{destination}} rejected spans": _rate(
                    "fleetlens_forwarding_rejected_spans_total", by="destination"
                ),
            },
        ),
        _chart(
            "Faults",
            "Per second. See the log for details.",
            "short",
            {
                "Analysis errors": _rate("fleetlens_analysis_faults_total"),
                "Spans with unreadable content": _rate("fleetlens_unreadable_content_total"),
                "Damaged spool files": _rate("fleetlens_spool_damaged_segments_total"),
                "Traces sent back by the sweep": _rate("fleetlens_repaired_traces_total"),
            },
        ),
        _chart(
            "CPU by job",
            "As a share of one core, in each job's own thread.",
            "percentunit",
            {"{{stage}}": _rate("fleetlens_job_cpu_seconds_total", by="stage")},
        ),
        _chart(
            "Memory",
            "Resident memory of each process.",
            "bytes",
            {"{{instance}}": f"max by (instance) ({_of('process_resident_memory_bytes')})"},
        ),
        _chart(
            "Stalled jobs",
            "1 while a job has failed or hung for too long.",
            "short",
            {"{{stage}}": f"max by (stage) ({_of('fleetlens_job_stalled')})"},
        ),
        _rates("Heartbeats", "By result.", "fleetlens_heartbeats_total", "result"),
        _chart(
            "Damaged files",
            "Damaged parts and spool files found in the last day.",
            "short",
            {"{{place}}": f"max by (place) ({_of('fleetlens_damaged_files')})"},
        ),
        _rates("Judged runs", "Runs chosen for a judge.", "fleetlens_judge_runs_total", "judge, result"),
        _rates("Judges' tokens", "As the judges report.", "fleetlens_judge_tokens_total", "judge, direction"),
        _chart(
            "Judges' cost",
            "Per hour, for the calls whose price is known.",
            "currencyUSD",
            {"{{judge}}": f"3600 * {_rate('fleetlens_judge_cost_usd_total', by='judge')}"},
        ),
        _chart(
            "Slots by replica",
            "They add up to 256. A replica has more than its share while another is missing.",
            "short",
            {"{{instance}}": f"max by (instance) ({_of('fleetlens_slots')}) > 0"},
        ).span(12),
        _chart(
            "Leader",
            "The replica that runs the fleet-wide jobs and sends alerts.",
            "short",
            {"{{instance}}": f"max by (instance) ({_of('fleetlens_leader')}) > 0"},
        ).span(12),
    ]


def _label(name: str, series: str) -> build.QueryVariable:
    return several(
        build.QueryVariable(name)
        .label(name.capitalize())
        .datasource(PROMETHEUS)
        .query(f"label_values({series}, {name})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    )


def _of(metric: str, *matchers: str) -> str:
    return metric + "{" + ", ".join(['job=~"$job"', 'instance=~"$instance"', *matchers]) + "}"


def _rate(metric: str, *matchers: str, by: str = "") -> str:
    return f"sum{by and f' by ({by}) '}(rate({_of(metric, *matchers)}[$__rate_interval]))"


def _query(expression: str, place: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(PROMETHEUS).ref_id(chr(ord("A") + place)).expr(expression)


def _stat(title: str, description: str, unit: str, expression: str) -> stat.Panel:
    return number(title, description, unit).datasource(PROMETHEUS).with_target(_query(expression).instant())


def _chart(title: str, description: str, unit: str, by_legend: dict[str, str]) -> timeseries.Panel:
    panel = chart(title, description, unit, width=8).datasource(PROMETHEUS)
    for place, (legend, expression) in enumerate(by_legend.items()):
        panel.with_target(_query(expression, place).range().legend_format(legend))
    return panel


def _rates(title: str, description: str, metric: str, by: str) -> timeseries.Panel:
    legend = " ".join(f"{{{{{label}}}}}" for label in by.split(", "))
    return _chart(title, f"Per second. {description}", "short", {legend: _rate(metric, by=by)})
