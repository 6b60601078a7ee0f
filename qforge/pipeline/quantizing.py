"""Where a build's plan comes from: the input file, or the configured methods under protection."""

import tempfile
from dataclasses import replace
from pathlib import Path

from qforge.analysis.build_data import BuildData
from qforge.analysis.judge import Judge, Judges
from qforge.analysis.node_types import check_types
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.messages import explaining_os_errors
from qforge.core.plan import QuantPlan
from qforge.engine.network import Network
from qforge.pipeline.preflight import Prepared
from qforge.quant.auto.goal import Scores, metric_score, read_goal
from qforge.quant.auto.search import Outcome, Search
from qforge.quant.graph_pass import equalize
from qforge.quant.quantize import quantize

_QUICK_SAMPLES = 12


def find_plan(
    prepared: Prepared, original: Network, data: BuildData, judges: Judges | None, stage: Path
) -> tuple[Network, Outcome]:
    """The plan, and the network that it describes, which differs from `original` after a graph pass."""
    config, loaded = prepared.config, prepared.loaded
    if loaded.plan:
        network = Network(loaded.equalized, original.device) if loaded.equalized else original
        return network, Outcome(loaded.plan)
    assert judges
    settings, scheme = config.quant, prepared.target.scheme
    work_folder = _usable(Path(config.work_dir)) if config.work_dir else stage
    has_other_shapes = any(processor.src_extra_shapes for processor in config.input_processors)
    weights = judges.final.purpose.weights
    network = equalize(original, data.feeds, settings, scheme, has_other_shapes, weights)
    if settings.protect or settings.enable_auto:
        goal = read_goal(settings, scheme, has_metric=prepared.metric is not None)
        by_map = "map_change" in goal.least
        judge = judges.final if (by_map or "metric" in goal.least) and not data.search else judges.steering
        if by_map and judge.box_labels is None:
            raise UserError("quant.auto.max_map_loss needs a detector, and labelled objects in eval.dataset.")
        if "metric" in goal.least:
            goal = goal.for_metric(judge.metric_name)
        referee = Referee(judge, network, needs_all=by_map)
        outcome = Search(network, data.feeds, settings, scheme, goal, referee, config.seed, work_folder).run()
        if by_map and (boxes := judge.verdict(network, outcome.plan).scores.boxes):
            _qualify_map_goal(-goal.least["map_change"], boxes.boxes.margin, is_reported=not data.search)
        settings = replace(settings, layer_configs=outcome.layer_configs)
    else:
        outcome = Outcome(
            quantize(network, data.feeds, settings, scheme, config.seed, work_folder, None, weights)
        )
    if settings.check and not scheme.dictates_types:
        check_types(network.model.graph, outcome.plan, settings, scheme)
    return network, outcome


def _qualify_map_goal(goal: float, margin: float, is_reported: bool) -> None:
    if margin > goal:
        events.warn(
            f"quant.auto.max_map_loss is {goal:g}, but these photos measure the loss only to ±{margin:.1f}, "
            "so the search may have followed chance. Four times as many would halve that."
        )
    if is_reported:
        events.note(
            "The types were chosen on the photos that are scored. To keep them apart, set eval.search_share."
        )


class Referee:
    """Gives the search the judge's verdict as numbers."""

    def __init__(self, judge: Judge, network: Network, needs_all: bool = False) -> None:
        """With `needs_all`, no draft is judged on just a few samples: their mAP would be noise."""
        self._judge, self._network, self._needs_all = judge, network, needs_all
        self.samples = len(judge.samples)
        self.weights = judge.purpose.weights

    def scores(self, plan: QuantPlan, quick: bool = False) -> Scores:
        judge, state = self._judge, self._judge.purpose.state_pairs
        judge.remember()
        quick = quick and not (state or self._needs_all)
        verdict = judge.verdict(self._network, plan, _QUICK_SAMPLES if quick else None)
        scores, original = verdict.scores, judge.purpose.original
        # State outputs are judged only through their effect on the others. So are indices, if there are
        # scores.
        ends = [
            value.name
            for value in original.model.graph.outputs
            if value.dtype and value.dtype.is_floating_point()
        ]
        names = [name for name in scores.outputs if name not in state] or scores.outputs
        outputs = [scores.similarities[name] for name in [name for name in names if name in ends] or names]
        metric = [(name, found) for name, (_, found) in scores.metric.items() if found is not None]
        return {
            "sqnr_db": min(output.sqnr_db for output in outputs),
            "cosine": min(output.cosine for output in outputs),
            **(metric_score(*metric[0]) if metric else {}),
            **({"map_change": -scores.boxes.boxes.loss} if scores.boxes and self._needs_all else {}),
            "agreement": scores.agreement,
            "headroom_db": verdict.headroom_db,
            "safety_db": verdict.safety_db,
            "intact": not verdict.has_ruined_part,
        }


def _usable(folder: Path) -> Path:
    """Checks now that the folder is writable, so that it does not fail halfway through the build."""
    with explaining_os_errors(f"work_dir: cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    return folder
