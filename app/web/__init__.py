"""The web app: HTTP endpoints and server-sent events over the API, and static pages with no build step."""
