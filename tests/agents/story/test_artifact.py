import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fabula import aio
from support import stories
from support.provider import Error
from support.servers import wait_until_async

LETTER = {"base_type": "letter", "visual_style": "handwritten", "content": "memory", "interaction": "unfold"}
SIMILAR_LETTER = LETTER | {"interaction": "flip"}  # shares 3 of 5 tags: similarity is exactly the threshold, 0.6
MAP = {"base_type": "map", "visual_style": "blueprint", "content": "clue", "interaction": "explore"}


@pytest.mark.parametrize(
    ("answers", "expected_tags", "similarity"),
    [
        ([SIMILAR_LETTER], SIMILAR_LETTER, 0.6),
        ([LETTER, MAP], MAP, 0),
        ([LETTER, LETTER], LETTER, 1),
        ([LETTER, None], LETTER, 1),
    ],
)
async def test_artifact_too_similar_to_the_previous_one_is_regenerated_once(
    provider, answers, expected_tags, similarity
):
    remaining = [LETTER, *answers]

    def respond(request):
        if request.role == "artifact":
            tags = remaining.pop(0)
            return request.answer(**tags) if tags else Error(400)

    provider.respond = respond
    _, second = await stories.read_bodies((await stories.run(turns=5)).episode, "artifact_made")
    assert (second.tags.interaction, second.likeness, remaining) == (expected_tags["interaction"], similarity, [])
    assert ("used up" in provider.get_requests("artifact")[-1].prompt) == (len(answers) == 2)


async def test_artifact_interaction_reaches_the_next_narrator_prompt(provider):
    async with aio.play("a walk", model=stories.MOCK) as story:
        await story.say("1")
        await wait_until_async(lambda: story.artifacts)
        await story.use_artifact("hold it to the light")
        await story.say("2")
    (event,) = await stories.read_events(story.episode, "artifact_used")
    assert event.turn == 2
    assert "hold it to the light" in provider.get_requests("narrator")[1].prompt
    assert (await aio.verify(story.episode)).identical


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
async def test_sandboxed_page_runs_without_access_to_network_or_parent(provider, tmp_path):
    requested_paths = []

    class RecordingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(404)

    server = HTTPServer(("127.0.0.1", 0), RecordingHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    html = f"""<script>
        new Image().src = "{url}/image";
        fetch("{url}/fetch").catch(() => {{}});
        try {{ parent.document.title = "taken" }} catch {{ console.log("ran in a sandbox") }}
        setTimeout(() => location = "{url}/navigate", 100);
    </script>"""
    provider.respond = lambda request: request.role == "artifact" and request.answer(html=html, title="</title><b>")
    page = await aio.artifact((await stories.run(turns=2)).episode, 1)

    def render_page(content):
        (tmp_path / "page.html").write_text(content)
        offline_flags = (
            "--disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync"
        )
        flags = (
            f"--headless --dump-dom --enable-logging=stderr --virtual-time-budget=3000 --disable-quic {offline_flags}"
        )
        root_flags = ["--no-sandbox"] if os.geteuid() == 0 else []
        command = ["chromium", *flags.split(), *root_flags, f"--user-data-dir={tmp_path}/profile", "page.html"]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    rendered = render_page(page)
    assert "ran in a sandbox" in rendered.stderr
    assert "<title>&lt;/title&gt;&lt;b&gt;</title>" in rendered.stdout
    assert requested_paths == []
    render_page(html)
    assert "/image" in requested_paths, "the same page must reach the server without the sandbox"
    server.shutdown()
