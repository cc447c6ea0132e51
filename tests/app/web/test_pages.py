"""Browser tests of the web app, which run in the system's Chromium."""

import shutil
import signal
import socket
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from playwright.sync_api import expect

import fabula
from fabula.policies.credit.finding import Culprit
from support import order_team
from support.browser import browser as browser, page as page
from support.commands import run_cli, run_cli_json
from support.provider import Answer, Error
from support.stories import MOCK, is_narrator_turn
from support.studies import write_study


def begin_story(page, about):
    page.get_by_label("What is on your mind").fill(about)
    page.get_by_role("button", name="Begin").dblclick()


def send_input(page, text):
    page.get_by_label("What you say or do").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator(".said").last).to_have_text(text)


def override_response(page, url, **fields):
    page.route(url, lambda route: route.fulfill(json=route.fetch().json() | fields))


def test_story_completes_across_a_mid_reply_reload_and_a_server_crash(serve, provider, page):
    web = serve("--model", MOCK)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(web.link)
    begin_story(page, "A lighthouse")
    page.locator(".choice").first.dblclick()
    expect(page.locator(".reply")).to_have_count(2)
    provider.respond = lambda request: is_narrator_turn(request, 2) and Answer(request.answer().text, piece_delay_s=0.3)
    send_input(page, "<img src=x onerror=alert(1)> I climb")
    expect(page.locator(".draft p")).to_be_visible()
    page.reload()
    expect(page.locator(".draft p")).to_be_visible()
    provider.respond = lambda request: None
    web.stop(signal.SIGKILL)
    web.start()
    expect(page.locator(".reply")).to_have_count(3)
    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("button", name="Go on")).to_be_focused()
    page.reload()
    expect(page.locator(".reply")).to_have_count(3)
    page.get_by_role("button", name="Go on").click()
    page.get_by_role("button", name="Ask for the ending").click()
    expect(page.locator(".end")).to_be_visible()
    assert (page.locator(".said").count(), page.locator("img").count(), len(run_cli_json("ls"))) == (3, 0, 1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("button", name="Delete my story").click()
    expect(page.get_by_role("button", name="Begin")).to_be_visible()
    assert run_cli_json("ls") == []


def test_life_episode_is_played_and_rewound(serve, page):
    page.goto(serve().link)
    page.get_by_label("Help with a plan").check()
    begin_story(page, "A quiet trip in nature, at a slow pace")
    send_input(page, "That is too expensive")
    expect(page.locator(".reply").last).to_contain_text("I would change to")
    page.get_by_role("button", name="Rewind a turn").click()
    expect(page.locator(".reply")).to_have_count(1)
    page.get_by_role("button", name="Yes, go ahead.").click()
    expect(page.frame_locator("figure iframe").frame_locator("iframe").get_by_role("checkbox")).to_have_count(4)


def test_researcher_pages_support_fork_diff_effect_feedback_and_attribution(serve, page):
    run_cli("run", "travel_001", "--change", "none")
    run_cli("run", "kiln", "--turns", 2)
    page.goto(serve().link)
    page.get_by_role("link", name="Episodes").click()
    page.get_by_label("Search").fill("kiln")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.locator("tbody a").click()
    page.locator("[data-id='1.memory.1']").click()
    expect(page.locator(".detail")).to_contain_text("Raw answer")
    expect(page.locator(".detail")).to_contain_text("came to know")
    page.locator("[data-id='1.user.1']").click()
    expect(page.locator(".detail h2")).to_contain_text("1.user.1")
    page.get_by_label("Edit").fill('{"text": "I put the hammer down."}')
    page.get_by_role("button", name="Fork and compare").click()
    expect(page.locator(".finding td").nth(2)).to_contain_text("I put the hammer down.")
    override_response(page, "**/effect", failure_bounds=[-0.25, 0.5])
    page.get_by_role("button", name="Estimate the effect").click()
    expect(page.locator(".finding")).to_contain_text("Effect on story_q")
    expect(page.locator(".finding")).to_contain_text("could detect a change of about")
    expect(page.locator(".finding")).to_contain_text("between -0.25 and +0.50")
    page.get_by_role("link", name="Episodes").click()
    page.get_by_role("row").filter(has_text="fails").get_by_role("link").click()
    page.get_by_role("button", name="Add feedback").click()
    page.get_by_label("How did it go?").fill("I regret it. I lived on ice packs")
    page.get_by_role("button", name="Send", exact=True).click()
    page.get_by_label("It is also about").select_option("knee_pain")
    page.get_by_role("button", name="Send", exact=True).click()
    expect(page.locator(".finding")).to_contain_text("regret 0.85. It is about: knee pain.")
    culprits = [Culprit("user", 1, "1.user.1"), Culprit("memory", 1, "1.memory.1", effect=0.5, interval=(0.25, 1))]
    override_response(page, "**/attribute", culprits=msgspec.to_builtins(culprits))
    page.get_by_role("button", name="Ask the Critic").click()
    expect(page.locator(".finding button")).to_have_text(["1.user.1", "1.memory.1"])
    expect(page.locator(".finding")).to_contain_text("+0.50 (+0.25 to +1.00)")
    expect(page.locator(".finding")).to_contain_text("missing or bad clarification")
    page.get_by_role("link", name="Fleet").click()
    expect(page.locator("main")).to_contain_text("No worker is running")
    page.get_by_role("link", name="Reports").click()
    expect(page.frame_locator("iframe").frame_locator("iframe").locator("#policies")).to_contain_text("upper_bound")


def test_completed_study_is_ranked_and_calibrated(serve, provider, page):
    Path("study.yaml").write_text(
        "name: s\nconsent: May we?\nturns: 1\nmodels: [openai/good, openai/fair, openai/poor]"
    )
    ratings = {"good": 5, "fair": 3, "poor": 1}
    for link in serve("--study", "study.yaml").served["studies"]["s"][:2]:
        page.goto(link)
        page.get_by_role("button", name="I agree").click()
        for _ in ratings:
            begin_story(page, "Rain")
            page.locator(".choice").first.click()
            expect(page.locator("fieldset")).to_have_count(11)
            rating = ratings[provider.get_requests("narrator")[-1].body["model"]]
            page.evaluate(f"document.querySelectorAll('[value=\"{rating}\"]').forEach((input) => input.click())")
            page.get_by_role("button", name="Send my ratings").click()
        expect(page.locator("h1")).to_have_text("Thank you")
    assert run_cli_json("study", "study.yaml", "--out", "results")["finished"] == 2
    for command, name in (("rank", "ratings"), ("calibrate", "scores")):
        assert [row["model"] for row in run_cli_json(command, f"results/{name}.csv")["models"]] == [
            f"openai/{model}" for model in ratings
        ]


def test_labelled_plan_pairs_produce_a_win_rate(serve, page):
    run_cli("life", "bench", "--issues", 2, "--export-labels", "pairs.csv", "--label-share", 0.2)
    Path("study.yaml").write_text("name: s\nconsent: May we?\npairs: pairs.csv\npairs_each: 2")
    page.goto(serve("--study", "study.yaml").served["studies"]["s"][0])
    page.get_by_role("button", name="I agree").click()
    page.get_by_role("button", name="Plan A").click()
    page.get_by_text("2 of 2").wait_for()
    page.get_by_role("button", name="Plan A").hover()
    page.mouse.down(click_count=2)  # the second click of a double click arrives after the next pair is shown
    page.mouse.up(click_count=2)
    page.get_by_role("button", name="Undo my last answer").click()
    page.get_by_text("1 of 2").wait_for()
    page.get_by_role("button", name="Plan B").click()
    page.get_by_text("2 of 2").wait_for()
    page.get_by_role("button", name="They are as good").click()
    expect(page.locator("h1")).to_have_text("Thank you")
    run_cli("study", "study.yaml", "--out", "results")
    result = run_cli_json("life", "labels", "results/pairs.csv")
    assert result["labels"] == 2 and sum(win_rate["labels"] for win_rate in result["HPWR"].values()) == 4


def iter_received_bytes(listener):
    """Yield the data sent to `listener`. An empty connection is ignored, since Chromium may preconnect."""
    with suppress(BlockingIOError):
        while True:
            with listener.accept()[0] as connection, suppress(TimeoutError):
                connection.settimeout(0.3)
                yield from filter(None, [connection.recv(1_000)])


def test_artifact_posts_actions_but_cannot_read_the_page_navigate_or_send_requests(serve, provider, page):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        expressions = [
            "top.document.title",
            "parent.document.title",
            "localStorage.token",
            "document.cookie",
            f"top.location = '{url}'",
            f"parent.location = '{url}'",
            f"open('{url}').name",
            f"void fetch('{url}').catch(() => {{}})",
            f"void (new Image().src = '{url}')",
            f"void new WebSocket('{url.replace('http', 'ws')}')",
            f"void navigator.sendBeacon('{url}')",
            f"void document.body.append(Object.assign(document.createElement('iframe'), {{src: '{url}'}}))",
            "void document.forms[0].submit()",
        ]
        attempts = "".join(
            f"try {{ if (({expression}) !== undefined) got.push({index}) }} catch {{}}\n"
            for index, expression in enumerate(expressions)
        )
        html = f"""<form action="{url}"></form><style>@import "{url}";</style><object data="{url}"></object>
            <button id=use>Use</button><button id=go>Go</button><script>
            parent.postMessage({{action: "unasked"}}, "*");
            use.onclick = () => {{ const got = []; {attempts} parent.postMessage({{action: `got [${{got}}]`}}, "*") }};
            go.onclick = () => {{ location = "{url}" }}</script>"""
        provider.respond = lambda request: request.role == "artifact" and request.answer(html=html)
        Path("fabula.toml").write_text("[story]\nartifact_every = 1")
        web = serve("--model", MOCK)
        page.goto(web.link)
        begin_story(page, "A lighthouse")
        send_input(page, "I look around")
        expect(page.locator("figure").first).to_be_visible()
        artifact_frame = page.frame_locator("figure iframe").last.frame_locator("iframe")
        artifact_frame.get_by_role("button", name="Use").click()
        expect(page.locator(".used")).to_contain_text(["got []"])
        artifact_frame.get_by_role("button", name="Go").click()
        page.wait_for_timeout(500)
        listener.setblocking(False)
        assert list(iter_received_bytes(listener)) == []
    assert page.url.startswith(f"{web.url}/#/play/") and page.locator(".used").count() == 1


def test_bare_address_clears_the_participants_token_and_they_can_return_and_withdraw(serve, provider, page):
    write_study()
    provider.respond = lambda request: Error(401)
    web = serve("--study", "study.yaml")
    link, signed_out = web.served["studies"]["s"][0], page.get_by_role("heading", name="Not signed in")
    page.goto(web.link)  # the owner's token must not outlast a participant's visit
    page.get_by_role("link", name="Studies").wait_for()
    page.goto(link)
    page.get_by_role("button", name="I agree").click()
    page.get_by_label("anything to stay away from").fill("no hospitals")
    begin_story(page, "Rain")
    page.get_by_role("button", name="Try again").wait_for()
    page.get_by_role("button", name="Leave").click()
    expect(page.locator("main")).to_contain_text("technical")
    page.reload()
    expect(page.locator("main")).to_contain_text("no hospitals")
    assert page.evaluate("localStorage.length") == 0

    page.goto(web.url)
    expect(signed_out).to_be_visible()
    page.evaluate("token => localStorage.setItem('token', token)", link.partition("#token=")[2])  # as the release did
    page.reload()
    expect(signed_out).to_be_visible()
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0

    page.goto(link)
    page.get_by_role("button", name="Withdraw").click()
    expect(page.locator("h1")).to_have_text("You have withdrawn")
    assert web.call("GET", "/api/episodes") == []


def test_sign_out_revokes_the_link_in_every_tab_and_shows_the_new_one_once(serve, provider, page):
    write_study()
    web = serve("--study", "study.yaml")
    link, other_tab = web.served["studies"]["s"][0], page.context.browser.new_page()
    signed_out, sign_out = (
        page.get_by_role("heading", name="Not signed in"),
        page.get_by_role("button", name="Sign out"),
    )
    page.clock.install()
    page.goto(link)
    page.get_by_role("button", name="I agree").click()
    begin_story(page, "Rain")
    page.locator(".reply").wait_for()
    other_tab.goto(link)
    other_tab.locator(".reply").wait_for()
    page.route("**/sign_out", lambda route: route.abort(), times=1)
    sign_out.click()
    expect(page.locator("#notice")).to_contain_text("not signed out yet")

    def navigate_away_and_back():
        page.goto(f"{web.url}/style.css")
        page.go_back()

    hide_button = page.get_by_role("button", name="Hide the link")
    for dismiss in (page.reload, navigate_away_and_back, hide_button.click, lambda: page.clock.fast_forward("03:01")):
        sign_out.click()
        new_link = page.locator(".link").inner_text()
        assert page.evaluate("localStorage.length + sessionStorage.length") == 0
        assert page.url == f"{web.url}/#/study"
        dismiss()
        expect(signed_out).to_be_visible()
        assert "#token=" not in page.content()
        page.goto(link)
        expect(page.locator("#notice")).to_contain_text("revoked")
        page.goto(link := new_link)
        page.locator(".reply").wait_for()

    expect(other_tab.locator("#notice")).to_contain_text("revoked")
    expect(other_tab.locator(".reply")).to_have_count(0)
    page.get_by_role("button", name="Withdraw").click()
    expect(page.locator("h1")).to_have_text("You have withdrawn")


def test_participant_is_asked_for_boundaries_again_after_each_deletion(serve, provider, page):
    write_study()
    provider.respond = lambda request: Error(401)  # so that no story needs a rating
    web = serve("--study", "study.yaml")
    boundaries_input, notice = page.get_by_label("anything to stay away from"), page.locator(".safety")
    page.goto(web.served["studies"]["s"][0])
    page.get_by_role("button", name="I agree").click()
    boundaries_input.fill("no hospitals")
    begin_story(page, "Rain")
    page.get_by_role("button", name="Try again").wait_for()
    page.get_by_role("button", name="Leave").click()
    page.get_by_text("still apply: no hospitals").wait_for()

    web.call("DELETE", f"/api/plays/{web.call('GET', '/api/episodes')[0]['episode']}")  # the open form is now stale
    begin_story(page, "Rain")
    expect(notice).to_contain_text("enter it again")
    assert web.call("GET", "/api/episodes") == []
    begin_story(page, "Rain")
    page.get_by_role("button", name="Delete my story").click()
    expect(notice).to_contain_text("enter it again")
    expect(boundaries_input).to_have_value("")


@pytest.fixture
def team_server():
    """Serve in this process, which has already imported AutoGen."""
    with fabula.serve(port=0, allow=[order_team.build_team]) as server:
        yield server


def test_team_has_a_lane_for_each_agent_and_its_fork_asks_for_tool_kinds(provider, team_server, page):
    provider.respond = order_team.respond
    episode = fabula.run_team(order_team.build_team, "Refund order 17", model=MOCK).episode
    page.goto(team_server.link)
    page.goto(f"{team_server.url}/#/episode/{episode}")
    expect(page.locator(".lanes th")).to_have_text(["Turn", "bus", "team", "clerk", "reviewer"])
    page.locator(".event.tool.fault").click()
    expect(page.locator(".detail dd")).to_have_text(["refund", "clerk", '{ "order": 17 }', "order 17 is locked"])
    expect(page.locator(".detail dt").last).to_have_text("Error")
    page.locator(".event.tool").first.click()
    expect(page.locator(".detail dd").last).to_have_text(f"Order 17: {order_team.MARKUP}")
    page.get_by_label("Edit").fill("No such order")
    page.get_by_role("button", name="Fork and compare").click()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#notice")).to_contain_text("Nothing was run")
    page.get_by_role("button", name="Fork and compare").click()
    expect(page.locator(".finding select")).to_have_value("")
    page.locator(".finding select").select_option("pure")
    page.get_by_role("button", name="Declare and continue").click()
    expect(page.locator(".finding")).to_contain_text("No such order")
    expect(page.locator(".finding")).to_contain_text("Result of the stub")
    expect(page.locator("img")).to_have_count(0)


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_program_is_listed_forked_compared_and_measured(refund_provider, serve, page):
    command = ["node", str(Path(__file__).parents[3] / "examples" / "programs" / "with_fetch.js"), "{task}"]
    episode = fabula.record(command, f"Refund order 17 {order_team.MARKUP}", tags={"note": order_team.MARKUP}).episode
    web = serve("--", *command)
    page.goto(web.link)
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator(".badge.tag")).to_have_text(f"note={order_team.MARKUP}")
    page.get_by_role("link", name="Refund order 17").click()
    page.locator('[data-id="4.program.2"]').click()
    expect(page.locator(".detail")).to_contain_text("function get_order")
    page.get_by_label("Edit").fill(f"No refund {order_team.MARKUP}")
    page.get_by_role("button", name="Fork and compare").click()
    expect(page.locator(".finding select")).to_have_count(3)
    for select in page.locator(".finding select").all():
        select.select_option("stateful")
    page.get_by_role("button", name="Declare and continue").click()
    page.locator(".finding").get_by_role("link").click()
    page.get_by_role("button", name="Show what differs").click()
    expect(page.locator(".finding")).to_contain_text(f"No refund {order_team.MARKUP}")
    expect(page.locator("img")).to_have_count(0)
    request = {"do": [{"do": "off", "role": "triage"}], "on": "turns", "pairs": 1}
    request["tools"] = dict.fromkeys(("get_order", "get_policy", "refund_order"), "stateful")
    assert web.call("POST", f"/api/episodes/{episode}/effect", request)["effect"] == -3
    swap = {"do": [{"do": "use", "role": "program", "actor": "touch executed"}], "tools": request["tools"]}
    assert web.request("POST", f"/api/episodes/{episode}/fork", swap)[0] == 400


def test_episode_list_is_filtered_and_shows_an_invalid_filter(serve, page):
    for version in (3, 4):
        fabula.run(turns=1, tags={"version": version, "note": order_team.MARKUP})
    page.goto(serve().link)
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator("tbody tr")).to_have_count(2)

    page.get_by_label("Filter").fill("status=done")
    page.keyboard.press("Enter")
    expect(page.locator("body")).to_contain_text("the choices are running")
    page.get_by_label("Filter").fill("tag.version>3 status=completed")
    page.keyboard.press("Enter")
    expect(page.locator("tbody .tag")).to_have_text(["version=4", f"note={order_team.MARKUP}"])
    page.get_by_label("Filter").clear()
    expect(page.locator("tbody tr")).to_have_count(2)
