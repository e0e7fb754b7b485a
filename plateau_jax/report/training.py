"""A run from scratch in words and tables."""

import re
from collections.abc import Sequence

from plateau_jax.report.progress import duration
from plateau_jax.report.text import Json, Summary, Table, checks_table, count, fixed, number, status

_TIMES = ("loss_flat_from", "plateau_start", "takeoff", "learned_at")
_NO_VERDICT = (
    "Recipes from scratch get no verdict, since each seed draws its own wait. A model's cost "
    "counts the stalled seeds too, at the recipe's speed when timed alone.",
)


def summarise_training(title: str, result: Json) -> Summary:
    level, shortcut = result["copy_level"], result["shortcut_level"]
    levels = f"Copy level {level:.3f}, shortcut level {fixed(shortcut)}."
    if result["level_is_fitted"]:
        levels = f"The task gives no roles, so the curves' stuck level, {level:.3f}, stands in."
    context = f"{levels} Takeoff is a lasting accuracy above {result['threshold']:.3f}."
    if learned := result.get("learned_level"):
        context += f" A seed has learned once it holds {learned:g}."
    runs, recipes = result["runs"], {line["arm"]: line for line in result.get("recipes", ())}
    arms = list(dict.fromkeys(run["arm"] for run in runs))
    length = f"{'up to ' if any(run['stopped_at'] for run in runs) else ''}{result['updates']:,}"
    findings = []
    for arm in arms:
        took_off = [run["status"] == "took_off" for run in runs if run["arm"] == arm]
        finding = f"{sum(took_off)} of {len(took_off)} seeds took off in {length} updates."
        finding += _learned(recipes[arm]) if recipes else ""
        findings.append(f"{arm}: {finding}" if arms[1:] else finding)
    tables = [_recipes(list(recipes.values())), _seeds(runs), _other_accuracies(runs)]
    tables += [checks_table(result)]
    notes = [*result["notes"], *(_NO_VERDICT if recipes else ())]
    return Summary(title, [context], [table for table in tables if table.rows], findings, notes)


def _learned(recipe: Json) -> str:
    if not recipe["learned"]:
        return " None learned."
    cost = duration(recipe["seconds_per_learned"])
    return f" {recipe['learned']} learned, at {cost} of training for each."


def _recipes(recipes: Sequence[Json]) -> Table:
    rows = [
        [
            line["arm"],
            f"{line['learned']} of {line['seeds']}",
            count(line["first_learned"]),
            number(1000 * line["seconds_per_update"]),
            fixed(line["seconds_per_learned"], 1),
            number(line["movement"]),
            f"{number(line['first_weight_rms'])} to {number(line['last_weight_rms'])}",
        ]
        for line in recipes
    ]
    header = ["arm", "learned", "first at", "ms an update", "s a model", "movement", "weight RMS"]
    return Table("Recipes", header, rows)


def _seeds(runs: Sequence[Json]) -> Table:
    times = [name for name in _TIMES if name in runs[0]]
    cells = [[*(count(run[t]) for t in times), fixed(run["final"]), status(run)] for run in runs]
    return _by_seed("Seeds", runs, [*times, "final", "status"], cells)


def _other_accuracies(runs: Sequence[Json]) -> Table:
    """By kind of question and by entity bucket, and where a curriculum switched."""
    columns = [(key, name) for key in ("at_switch", "ends") for name in runs[0].get(key, ())]
    header = [
        re.sub(r"(\d+)_(\d+)", r"\1-\2", name.replace("_accuracy", ""))
        + (" at the switch" if key == "at_switch" else "")
        for key, name in columns
    ]
    cells = [[fixed(run[key].get(name)) for key, name in columns] for run in runs]
    return _by_seed("Accuracy at the end, by kind", runs if columns else [], header, cells)


def _by_seed(
    title: str, runs: Sequence[Json], header: Sequence[str], cells: Sequence[Sequence[str]]
) -> Table:
    keys = ["arm", "seed"] if len({run["arm"] for run in runs}) > 1 else ["seed"]
    rows = [[*(str(run[k]) for k in keys), *own] for run, own in zip(runs, cells, strict=False)]
    return Table(title, [*keys, *(name.replace("_", " ") for name in header)], rows)
