"""The HTML report of an experiment, in the system's Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

import fabula
from fabula.engine.background import blocking
from fabula.lab.experiments import report
from support.browser import browser as browser, page as page
from support.experiment_results import build_ablation, build_comparison, build_row, build_task
from support.order_team import MARKUP
from support.programs import ask
from support.provider import Answer

ARABIC_TASK = "أريد استرداد ثمن الطلب رقم 17 من فضلك!"


def answer_politely(task):
    return ask(task, "You are a clerk. Be polite.")


def answer_briefly(task):
    return ask(task, "You are a clerk. Be brief.")


def open_report(page, result):
    blocking(report.write_report)(result, path := Path("report.html").absolute())
    requests, messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.goto(path.as_uri())
    assert (requests, messages) == ([path.as_uri()], [])
    assert page.locator("script, img, link").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def get_centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2


def test_comparison_shows_the_answer_the_interval_and_the_diff_of_a_regression(page, provider):
    provider.respond = lambda request: Answer(f"It is {'refused' if 'brief' in str(request.body) else 'paid'} {MARKUP}")
    episodes = [fabula.record(program, ARABIC_TASK).episode for program in (answer_politely, answer_briefly)]
    tasks = [
        build_task(ARABIC_TASK, 1, 0, episodes),
        build_task(MARKUP + "x" * 10_000 + "\ud800", 1, None, (episodes[0], "")),
        build_task("Where is order 18?", 0, 1),
    ]
    failures = {"failed_samples": 1, "failures": {f"treated: {MARKUP}": 1}, "failure_bounds": (0.15, 0.3)}
    page.set_viewport_size({"width": 380, "height": 700})
    open_report(page, result := build_comparison(tasks, stand_in=True, candidate=MARKUP, **failures))
    expect(page.locator("main > p").first).to_have_text(result.answer)
    expect(page.locator(".notice")).to_contain_text(["offline stand-in", "between +0.150 and +0.300"])
    expect(page.locator("dl")).to_contain_text("8 model calls, 2 reused, $0.0123")
    ticks = {text.text_content(): get_centre(text) for text in page.locator(".effects text").all()}
    assert list(ticks) == ["-1", "-0.5", "0", "0.5", "1"]
    assert get_centre(page.locator(".effect circle")) == pytest.approx((ticks["0"] + ticks["0.5"]) / 2, abs=1)
    assert ticks["0"] < page.locator(".interval").bounding_box()["x"] < page.locator(".bounds").bounding_box()["x"]

    worst, failed = page.locator(".regression").all()
    expect(worst.locator("code")).to_have_text(f"fabula diff {episodes[0]} {episodes[1]}")
    expect(worst.locator("pre")).to_contain_text("+You are a clerk. Be brief.")
    expect(worst.locator("mark")).to_contain_text(["paid", "refused"])
    assert worst.locator("summary bdi").evaluate("element => getComputedStyle(element).direction") == "rtl"
    expect(failed.locator("blockquote")).to_be_hidden()

    light_color = page.evaluate("getComputedStyle(document.body).color")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).color") != light_color
    page.emulate_media(media="print")
    assert page.evaluate("getComputedStyle(document.body).color") == light_color
    page.set_viewport_size({"width": 700, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert failed.locator("blockquote").evaluate("element => element.checkVisibility()")


def test_many_tasks_are_listed_worst_first_and_collapsed(page):
    tasks = [build_task(f"{'A long preamble. ' * 50}Task {index}", 0.5, index / 1_000) for index in range(1_000)]
    open_report(page, build_comparison(tasks[::-1]))
    assert page.locator(".regression").count() == report.MAX_DIFFS
    assert page.locator(".tasks tbody tr").count() == 1_000
    expect(page.locator("main > section .tasks tbody tr")).to_have_count(50)
    expect(page.locator(".tasks .text").first).to_contain_text("Task 0")
    expect(page.get_by_text("500 worse, 1 unchanged, 499 better")).to_be_visible()
    page.get_by_text("Tasks 801 to 1,000").click()
    expect(page.get_by_text("Task 999")).to_be_visible()


def test_ablation_has_an_interval_for_each_variant(page):
    no_estimate = dict.fromkeys(["effect", "low", "high", "detectable_effect"]) | {"significant": False}
    rows = [build_row("no memory", effect=-3, low=-4, high=-2), build_row(MARKUP, **no_estimate)]
    open_report(page, build_ablation(rows))
    expect(page.locator(".answer")).to_contain_text("“no memory” is worse than the full cast")
    expect(page.locator(".effects tbody th")).to_have_text(["no memory", MARKUP])
    assert (page.locator(".effect").count(), page.locator(".interval").count()) == (2, 1)


def test_report_replaces_only_an_earlier_report(tmp_path):
    for _ in range(2):
        blocking(report.write_report)(build_comparison([]), "report.html")
    (tmp_path / "tasks.csv").write_text("task\n")
    errors = {
        "tasks.csv": "not an experiment's report",
        "a/b.html": "no directory",
        ".": "exists",
        "": "a file",
        3: "3",
    }
    for path, message in (errors | {"x" * 300: "cannot write"}).items():
        with pytest.raises(fabula.BadInput, match=message):
            report.check_report_path(path)
    assert (tmp_path / "tasks.csv").read_text() == "task\n"
