"""The async public API. Concurrent calls share one Redis connection and one set of limits."""

from fabula.api.backups import backup as backup, restore as restore
from fabula.api.episodes import (
    play as play,
    play_on as play_on,
    resume as resume,
    run as run,
    run_cast as run_cast,
    run_team as run_team,
)
from fabula.api.feedback import feedback as feedback
from fabula.api.fleet import fleet as fleet, fleet_status as fleet_status, pause as pause, worker as worker
from fabula.api.inspection import (
    artifact as artifact,
    call as call,
    diff as diff,
    show as show,
    state as state,
    tail as tail,
    verify as verify,
    why as why,
)
from fabula.api.interventions import fork as fork, intervene as intervene
from fabula.api.life import life_compile as life_compile, life_play as life_play, life_play_on as life_play_on
from fabula.api.programs import record as record
from fabula.api.storage import (
    archive as archive,
    check as check,
    delete as delete,
    forks as forks,
    ls as ls,
    tag as tag,
)
from fabula.engine.player_session import PlayerSession as PlayerSession, Story as Story
from fabula.engine.reasking import reask as reask
from fabula.engine.transfer import export_log as export_log, import_log as import_log
from fabula.lab.experiments.ablation import ablate as ablate
from fabula.lab.experiments.attribution import attribute as attribute
from fabula.lab.experiments.comparison import compare as compare
from fabula.lab.experiments.effect import effect as effect
from fabula.lab.experiments.sweep import sweep as sweep
from fabula.lab.experiments.sweep_results import report as report
from fabula.lab.life.benchmark import life_bench as life_bench, life_labels as life_labels
from fabula.lab.life.credit_benchmark import life_credit as life_credit
from fabula.lab.life.failure_review import life_failures as life_failures, life_reviews as life_reviews
from fabula.lab.life.repair_runner import life_repair as life_repair
from fabula.lab.statistics.scoring import calibrate as calibrate, rank as rank
from fabula.lab.studies.export import study as study
from fabula.lab.training.runner import life_export as life_export, life_train as life_train
from fabula.web.server import serve as serve

replay = verify

__all__ = [name for name in dir() if name[0] != "_"]
