"""The node ranking as one HTML page that needs nothing else."""

from importlib.resources import files
from typing import Any

from hpc_tune.probes.ranking import figure
from hpc_tune.reports import ranking, ranking_slurm


def ranking_page(report: dict[str, Any]) -> str:
    import jinja2

    from hpc_tune.reports.ranking_plots import plots

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["figure"] = figure
    source = files("hpc_tune.reports").joinpath("ranking.html.j2").read_text(encoding="utf-8")
    return environment.from_string(source).render(
        report=report,
        headline=ranking.headline(report),
        remarks=[
            *ranking.fit_summary(report),
            *ranking.network_summary(report),
            *ranking.notes(report),
        ],
        plots=plots(report),
        exclusion=ranking_slurm.exclusion(report),
        weights=ranking_slurm.weights(report),
        table=_table(report),
    )


def _table(report: dict[str, Any]) -> dict[str, Any]:
    """Plain rows for the page's script, which draws only those on show."""
    nodes = report["nodes"]
    columns = ["rank", "node"] + ["partition"] * any(node["partition"] for node in nodes)
    columns += ["speed"] + ["distance"] * any(node["distance"] is not None for node in nodes)
    columns += ["predicted", "measured"] * ("application" in report)
    columns += ["change"] * ("baseline" in report)
    rows = []
    for node in nodes:
        worst = ranking.worst_readings(node)
        found = [worst.get(name) for name in report["probes"]]
        cells = [node[column] for column in columns] + [r and r["value"] for r in found]
        marked = [len(columns) + i for i, r in enumerate(found) if r and r["slow"]]
        rows.append([cells, marked, node["slow"]])
    return {"columns": columns + list(report["probes"]), "rows": rows}
