// The owner's list pages: episodes, the fleet, reports and studies.

import { formatLink, get } from "./api.js";
import { createSandboxedFrame, formatName, h, setChildren, showNotice, table } from "./dom.js";

export const statusBadge = (status) => h(`span.badge.${status}`, {}, status.replace("_", " "));
export const renderTags = (tags) => Object.entries(tags).flatMap(([key, value]) => [" ", h("span.badge.tag", {}, `${key}=${value}`)]);

export async function showEpisodesPage(page) {
  const list = h("div"), search = h("input", { type: "search", placeholder: "Search by id, title, status, model or tag", "aria-label": "Search", autofocus: true });
  const filter = h("input", { type: "search", placeholder: "Filter, then Enter: tag.version=3 status=failed score<0.5 since=7d", "aria-label": "Filter" });
  let where = "", latestPath;
  async function loadResults() {
    const path = latestPath = `episodes?${new URLSearchParams({ q: search.value, where })}`, results = await get(path);
    if (path !== latestPath) return;
    setChildren(list, results.length === 0 ? h("p", {}, where ? "No episode matches the filter." : "No episode. Play one, or try: fabula run") : table(["Episode", "Status", "Turns", "Calls", "Fallbacks", "Score", "Started"],
      results.map((result) => [
        [h("a", { href: `#/episode/${result.episode}` }, result.title ?? result.episode), h("small", {}, ` ${result.episode}${result.parent ? " · fork" : ""}`), renderTags(result.tags)],
        statusBadge(result.status), result.turns, result.model_calls, result.fallbacks,
        result.scores ? `${result.scores.story_q.toFixed(2)}${result.scores.stand_in ? " (stand-in)" : ""}` : result.verdict ? (result.verdict.passes ? "passes" : "fails") : result.score,
        new Date(result.created).toLocaleString(),
      ])));
  }
  search.addEventListener("input", () => loadResults().catch((error) => showNotice(error.message)));
  filter.addEventListener("input", () => filter.value || filter.dispatchEvent(new Event("change")));
  filter.addEventListener("change", () => {
    where = filter.value.trim();
    showNotice("");
    loadResults().catch((error) => { setChildren(list); showNotice(error.message); });
  });
  setChildren(page, h("section.wide", {}, search, filter, list));
  await loadResults();
}

export async function showFleetPage(page, signal) {
  while (!signal.aborted) {
    const { workers, queued_live, queued_batch, spent_today: spent, set_aside } = await get("fleet");
    const sumCounts = (counts) => Object.values(counts).reduce((sum, count) => sum + count, 0);
    setChildren(page, h("section.wide", {}, h("h1", {}, "Fleet"),
      h("p", {}, `Queued: ${queued_live} live, ${queued_batch} batch. Today: ${spent.calls.toLocaleString()} calls, ${spent.tokens.toLocaleString()} tokens, $${spent.cost_usd.toFixed(2)}.`),
      workers.length === 0 ? h("p", {}, "No worker is running, so episodes run in this server. To start some: fabula fleet")
        : table(["Worker", "Roles", "At work", "Stopped", "Fallbacks"], workers.map((worker) => [worker.id, worker.roles.join(", ") || "all", worker.episodes, sumCounts(worker.tally.stops), sumCounts(worker.tally.fallbacks)])),
      Object.entries(set_aside).map(([episode, reason]) => h("p", {}, statusBadge("set_aside"), " ", h("a", { href: `#/episode/${episode}` }, episode), ` ${reason}`))));
    await new Promise((resolve) => setTimeout(resolve, 2000));
  }
}

export async function showReportsPage(page, signal, selectedName) {
  const names = await get("reports"), name = selectedName ?? names[0], body = h("div.report", {}, h("p.progress", {}, "Working it out…"));
  setChildren(page, h("section.wide", {}, h("p.tools", {}, names.map((reportName) => h("a", { href: `#/reports/${encodeURIComponent(reportName)}` }, reportName))), body));
  setChildren(body, createSandboxedFrame(name, (await get(`reports/${encodeURIComponent(name)}`)).html, signal));
}

export async function showStudiesPage(page) {
  const studies = await get("studies");
  setChildren(page, h("section.wide", {}, studies.length === 0 && h("p", {}, "No study is running. To start one: fabula serve --study FILE"),
    studies.map(({ results, tokens }) => [
      h("h1", {}, results.name),
      h("p", {}, `Of ${results.participants}, ${results.consented} have consented and ${results.finished} have finished. For the results: fabula study FILE --out FOLDER`),
      results.withdrawn > 0 && h("p", {}, `Withdrawn: ${results.withdrawn}.`),
      results.excluded.length > 0 && table(["Excluded from the results", "Participant", "Reason"], results.excluded.map((exclusion) => [exclusion.subject, exclusion.participant, formatName(exclusion.reason)])),
      table(["Participant", "Current link, for them alone"], tokens.map((token, index) => [index, h("code", {}, formatLink(token))])),
    ])));
}
