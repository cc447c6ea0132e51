"""Times every job on the command line, in Python and on the web, at a typical size and at ten times that.

Each job runs once on `offline`, in a Redis that holds only its inputs. A command is timed as a whole process. A
function is timed in a new process, after its first import. A page is timed in Chromium until it renders, and any other
web job as one request. Memory is the peak RSS of the process or the server. `growth` is the ratio of the two times.
Requires Linux, GNU time and the `train` extra.
"""

import argparse
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from mocks import RedisServer, Web

import fabula
from fabula.policies.story.rubric import DIMENSIONS


class Job(NamedTuple):
    """In each template, {n} is `base_size` or ten times that. `Inputs` creates the values of other placeholders."""

    base_size: int
    unit: str
    command: str
    python: str
    web: str = ""


EPISODE_PATH = "/api/episodes/{story}"
LATE_FORK_BODY = '{{"do": [{{"do": "off", "role": "memory"}}], "at": {late}}}'
JOBS = {
    "run": Job(14, "turns", "run kiln --turns {n}", "run('kiln', turns={n})"),
    "run, life": Job(1, "issue", "run travel_007", "run('travel_007')"),
    "play": Job(
        14,
        "turns",
        "play Rain --turns {n} < {lines}",
        "play('Rain', turns={n}) as s: [s.say('Go') for _ in range({n})]",
    ),
    "resume": Job(14, "turns", "resume {paused} < /dev/null", "resume('{paused}')", "#/play/{paused} .reply"),
    "intervene": Job(
        14, "turns", "intervene {paused} --use memory=off", "intervene('{paused}', use={{'memory': 'off'}})"
    ),
    "pause": Job(14, "turns", "pause {paused}", "pause('{paused}')"),
    "ls": Job(200, "episodes", "ls --limit {n} #{many}", "ls({n}) #{many}", "#/episodes table #{many}"),
    "show": Job(14, "turns", "show {story}", "show('{story}')", "#/episode/{story} .event"),
    "show --state": Job(
        14,
        "turns",
        "show {story} --state judge",
        "state('{story}', 'judge')",
        f"GET {EPISODE_PATH}/events/{{late}}.memory.1",
    ),
    "tail": Job(14, "turns", "tail {story}", "tail('{story}')"),
    "replay": Job(14, "turns", "replay {story}", "verify('{story}')"),
    "fork": Job(
        14,
        "turns",
        "fork {story} --at {late} --use memory=off",
        "fork('{story}', at={late}, use={{'memory': 'off'}})",
        f"POST {EPISODE_PATH}/fork {LATE_FORK_BODY}",
    ),
    "diff": Job(14, "turns", "diff {story} {fork}", "diff('{story}', '{fork}')", f"GET {EPISODE_PATH}/diff/{{fork}}"),
    "effect": Job(
        14,
        "turns",
        "effect {story} --at {late} --use memory=off",
        "effect('{story}', at={late}, use={{'memory': 'off'}})",
        f"POST {EPISODE_PATH}/effect {LATE_FORK_BODY}",
    ),
    "ablate": Job(14, "turns", "ablate kiln auditor --turns {n}", "ablate(['kiln', 'auditor'], turns={n})"),
    "attribute, story": Job(
        14,
        "turns",
        "attribute {story} --budget 12",
        "attribute('{story}', budget=12)",
        f'POST {EPISODE_PATH}/attribute {{{{"budget": 12}}}}',
    ),
    "feedback": Job(14, "turns", "feedback {story} 'I regret it'", "feedback('{story}', 'I regret it')"),
    "attribute, life": Job(
        1, "issue", "attribute {regret}", "attribute('{regret}')", "POST /api/episodes/{regret}/attribute {{}}"
    ),
    "export": Job(14, "turns", "export {story} -o new.jsonl", "export_log('{story}', 'new.jsonl')"),
    "import": Job(200, "episodes", "import {copies}", "import_log('{copies}')"),
    "delete": Job(14, "turns", "delete {story} --yes", "delete('{story}')", "DELETE /api/plays/{story}"),
    "archive": Job(200, "episodes", "archive #{many}", "archive() #{many}"),
    "backup": Job(200, "episodes", "backup new.zip #{many}", "backup('new.zip') #{many}"),
    "restore": Job(200, "episodes", "restore {backup}", "restore('{backup}')"),
    "check": Job(200, "episodes", "check #{many}", "check() #{many}"),
    "sweep": Job(24, "stories", "sweep {sweep}", "sweep('{sweep}')"),
    "report": Job(24, "stories", "report {swept} --html new.html", "report('{swept}')", "GET /api/reports/{swept}"),
    "calibrate": Job(72, "stories", "calibrate {scores}", "calibrate('{scores}')"),
    "rank": Job(50, "raters", "rank {ratings}", "rank('{ratings}')"),
    "study": Job(12, "people", "study {study}", "study('{study}')", "GET /api/studies #{study}"),
    "fleet --status": Job(1, "fleet", "fleet --status", "fleet_status()", "GET /api/fleet"),
    "life compile": Job(1, "goal", "life compile 'A quiet trip'", "life_compile('A quiet trip')"),
    "life play": Job(1, "goal", "life play 'A quiet trip' < /dev/null", "life_play('A quiet trip') as s: s.reply()"),
    "life bench": Job(80, "issues a domain", "life bench --issues {n}", "life_bench(issues={n})"),
    "life labels": Job(8, "issues a domain", "life labels {labels}", "life_labels('{labels}')"),
    "life export": Job(150, "bundles", "life export new.jsonl --bundles {n}", "life_export('new.jsonl', bundles={n})"),
    "life repair": Job(1, "issue", "life repair {regret}", "life_repair('{regret}')"),
    "life failures": Job(20, "episodes", "life failures new.csv #{regrets}", "life_failures('new.csv') #{regrets}"),
    "life reviews": Job(20, "episodes", "life reviews {reviews}", "life_reviews('{reviews}')"),
    "life credit": Job(20, "failures", "life credit --trajectories {n}", "life_credit({n})"),
    "life train": Job(50, "steps", "life train --steps {n}", "life_train(steps={n})"),
}


class Inputs(dict):
    """Creates each input on first access."""

    def __missing__(self, name):
        self[name] = getattr(self, f"_create_{name}")(self["n"])
        return self[name]

    def _create_late(self, n):
        return n - 2

    def _create_story(self, n):
        return fabula.run("kiln", turns=n).episode

    def _create_fork(self, n):
        return fabula.fork(self["story"], at=n // 2, say="I wait").episode

    def _create_paused(self, n):
        with fabula.play("Rain", turns=2 * n) as story:
            for _ in range(n):
                story.say("Go")
        return story.episode

    def _create_lines(self, n):
        return write_file("lines.txt", "Go\n" * n)

    def _create_regret(self, n):
        issue = {"issue_id": "k", "domain": "travel", "visible_goal": "Five quiet days in nature"}
        issue["hidden_user_state"] = {"stable_preferences": ["nature"], "temporary_constraints": ["knee pain"]}
        episode = fabula.run(fabula.life_compile(write_file("k.json", json.dumps(issue))).issue, change="none").episode
        fabula.feedback(episode, "my knees hurt and we gave up")
        return episode

    def _create_regrets(self, n):
        fabula.attribute(self["regret"])
        return len(fabula.import_log(write_copies(self["regret"], n - 1)))

    def _create_reviews(self, n):
        self["regrets"]
        return write_file(
            "reviews.csv", "episode,cause\n" + "".join(f"{row.episode},question\n" for row in fabula.ls())
        )

    def _create_copies(self, n):
        return write_copies(fabula.run(turns=2).episode, n)

    def _create_many(self, n):
        return len(fabula.import_log(self["copies"]))

    def _create_backup(self, n):
        with fabula.testing.temporary_home():
            fabula.import_log(self["copies"])
            return fabula.backup("backup.zip").file

    def _create_sweep(self, n):
        return write_file("sweep.json", json.dumps({"models": ["offline"], "judges": ["offline"], "repeats": n // 24}))

    def _create_swept(self, n):
        fabula.sweep(self["sweep"])
        return self["sweep"]

    def _create_scores(self, n):
        rng, rows = random.Random(0), ["episode,persona,model,judge,dimension,score"]
        for index, name in ((index, name) for index in range(n) for name in DIMENSIONS):
            quality = 2 + index % 9 / 5 + rng.gauss(0, 0.5)
            scores = (min(max(round(quality + judge / 2 + rng.gauss(0, 0.5)), 1), 5) for judge in range(3))
            rows += (
                f"{index},p{index // 9 % 24},m{index % 9},j{judge},{name},{score}" for judge, score in enumerate(scores)
            )
        return write_file("scores.csv", "\n".join(rows))

    def _create_ratings(self, n):
        rng = random.Random(0)
        rows = (
            f"r{rater},m{model},{round(model / 9 + rng.gauss(3, 1))}\n"
            for rater in range(n)
            for model in rng.sample(range(20), 8)
        )
        return write_file("ratings.csv", "rater,model,score\n" + "".join(rows))

    def _create_study(self, n):
        models = [f"ollama/{name}" for name in "abc"]
        return write_file("study.json", json.dumps({"name": "s", "consent": "?", "participants": n, "models": models}))

    def _create_labels(self, n):
        time_process([*COMMAND, "life", "bench", f"--issues={n}", "--export-labels=labels.csv", "--label-share=1"])
        rng, sheet = random.Random(0), Path("labels.csv").read_text("utf-8-sig")
        return write_file("labels.csv", re.sub(",,$", lambda _: f",{rng.choice('AB')},", sheet, flags=re.MULTILINE))


COMMAND = [sys.executable, "-m", "fabula"]
PYTHON_TEMPLATE = """
import collections.abc, time, fabula
fabula.Result
start_time = time.perf_counter()
{statement}
if isinstance(globals().get("result"), collections.abc.Iterator): list(result)
print(time.perf_counter() - start_time)
"""


def write_file(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def write_copies(episode, count):
    fabula.export_log(episode, "one.jsonl")
    log = Path("one.jsonl").read_text(encoding="utf-8")
    return write_file("copies.jsonl", "".join(log.replace(episode, f"{index:012x}"[::-1], 1) for index in range(count)))


def time_process(arguments, stdin=os.devnull):
    """Return seconds, peak megabytes and stdout. Uses GNU time, because a direct child inherits this peak RSS."""
    with Path(stdin).open() as stdin_file:
        start_time = time.perf_counter()
        process = subprocess.run(
            ["time", "-f", "%M", *arguments], stdin=stdin_file, capture_output=True, text=True, check=False
        )
    assert process.returncode == 0, process.stderr
    return time.perf_counter() - start_time, int(process.stderr.split()[-1]) / 1_000, process.stdout


def measure_command(text):
    line, _, stdin = text.partition(" < ")
    return time_process([*COMMAND, *shlex.split(line, comments=True)], stdin or os.devnull)[:2]


def measure_python(text):
    _, megabytes, output = time_process(
        [
            sys.executable,
            "-c",
            PYTHON_TEMPLATE.format(statement=f"{'with' if ' as s:' in text else 'result ='} fabula.{text}"),
        ]
    )
    return float(output), megabytes


def measure_web(text):
    from playwright.sync_api import sync_playwright

    file_flags = [f"--{flag}={flag}.json" for flag in ("sweep", "study") if Path(f"{flag}.json").exists()]
    web, (route_or_method, target, *body) = Web(*file_flags), text.partition(" #")[0].split(" ", 2)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(web.link)
        page.goto("about:blank")
        start_time = time.perf_counter()
        if route_or_method.startswith("#"):
            page.goto(f"{web.url}/{route_or_method}")
            page.wait_for_function(f"() => document.querySelector({target!r})", polling=5)
        else:
            web.call(route_or_method, target, body[0].encode() if body else None)
        seconds = time.perf_counter() - start_time
    peak_kb = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{web.process.pid}/status").read_text())[1]
    web.stop()
    return seconds, int(peak_kb) / 1_000


INTERFACES = {"command": measure_command, "python": measure_python, "web": measure_web}


def measure_job(job, interface, size):
    with fabula.testing.temporary_home(), tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        server = RedisServer(Path(directory, "redis"))
        os.environ["FABULA_REDIS_URL"] = server.url
        try:
            return INTERFACES[interface](getattr(job, interface).format_map(Inputs(n=size)))
        finally:
            server.kill()
            os.chdir(Path(directory).parent)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"Default: all of {'; '.join(JOBS)}")
    parser.add_argument("--way", dest="interfaces", action="append", choices=INTERFACES, help="Default: all")
    args = parser.parse_args()
    for name, interface in (
        (name, interface) for name in args.jobs or JOBS for interface in args.interfaces or INTERFACES
    ):
        if getattr(job := JOBS[name], interface):
            sizes = [job.base_size, 10 * job.base_size][: 1 + (job.base_size > 1)]
            measurements = [measure_job(job, interface, size) for size in sizes]
            cells = [
                f"{size:,} {job.unit}: {seconds:.2f} s, {peak:.0f} MB"
                for size, (seconds, peak) in zip(sizes, measurements, strict=True)
            ]
            growth = [f"growth {measurements[1][0] / measurements[0][0]:.1f}"] if measurements[1:] else []
            print(" | ".join([name, interface, *cells, *growth]), flush=True)
