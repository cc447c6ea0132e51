"""Wraps a model's HTML so that it can be opened safely."""

from html import escape

from fabula.agents.messages import ArtifactMade

# The frame inherits this policy. With no `frame-src`, it cannot navigate itself to a server either.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; "
    "img-src data:; font-src data:; form-action 'none'; base-uri 'none'"
)


def build_sandboxed_page(artifact: ArtifactMade) -> str:
    """Return a page that runs `artifact` with no network requests, cookies or access to the parent page."""
    return (
        '<!doctype html>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">\n'
        f"<title>{escape(artifact.title)}</title>\n"
        '<iframe sandbox="allow-scripts" style="position:fixed;inset:0;width:100%;height:100%;border:0" '
        f'title="{escape(artifact.title)}" srcdoc="{escape(artifact.html)}"></iframe>\n'
    )
