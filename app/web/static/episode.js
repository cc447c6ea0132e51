// The episode page: a timeline with one lane per actor or agent, event details, forks, effects and attribution.

import { followStream, get, post } from "./api.js";
import { button, field, form, formatName, h, setChildren, showNotice, table } from "./dom.js";
import { renderTags, statusBadge } from "./overviews.js";
import { createProgramEditor } from "./program.js";
import { createKindsForm, renderToolCall, renderToolRequest } from "./tools.js";

const LANES = ["bus", "architect", "user", "narrator", "memory", "planning", "pacing", "artifact", "oracle", "judge"];
const formatJson = (value) => JSON.stringify(value, null, 1);
const formatSigned = (value) => (value === null ? "?" : `${value < 0 ? "" : "+"}${value.toFixed(2)}`);
const createDetails = (label, text, open = false) => h("details", { open }, h("summary", {}, label), h("pre", { dir: "auto" }, text));
const formatRowType = (row) => (row.tool ? "tool call" : formatName(row.type));
const episodeLink = (episode) => h("a", { href: `#/episode/${episode}` }, episode);

export async function showEpisodePage(page, signal, episode) {
  const path = `episodes/${episode}`, lanes = h("div.lanes"), status = h("span"), loadEarlier = h("span"), findings = h("div");
  const detail = h("aside.detail", {}, h("p", {}, "Pick an event to see its cause, prompt and cost, or to fork from it."));
  let { result, first, rows, cast } = await get(`${path}/events`), onlyFaults = false, redrawTimer = false;
  const toolKinds = {}, isProgram = cast === "program", hasMembers = isProgram || cast === "team";
  let resolveKinds;

  function renderTimeline() {
    redrawTimer = false;
    const visibleRows = rows.filter((row) => row.is_fault || !(onlyFaults || row.type === "handled")), presentRoles = new Set(rows.map((row) => row.role));
    const roles = [...new Set([...(hasMembers ? ["bus", cast] : LANES), ...presentRoles])].filter((role) => presentRoles.has(role));
    const renderCell = (turn, role) => visibleRows.filter((row) => row.turn === turn && row.role === role).map((row) =>
      h(`button.event${row.tool ? ".tool" : ""}.${row.is_fault ? "fault" : !row.tool && ["call", "call_started"].includes(row.type) ? "call" : "sent"}`, { title: row.gist, "data-id": row.id, onclick: () => selectEvent(row.id) },
        h("b", {}, `${row.is_fault ? "⚠ " : ""}${formatRowType(row)}`), h("small", { dir: "auto" }, row.gist)));
    const turns = [...new Set(visibleRows.map((row) => row.turn))].sort((a, b) => a - b);
    const { scrollTop = 0, scrollLeft = 0 } = lanes.firstChild ?? {};
    setChildren(lanes, table(["Turn", ...roles], turns.map((turn) => [turn, ...roles.map((role) => renderCell(turn, role))])));
    lanes.firstChild.scrollTo(scrollLeft, scrollTop);
    setChildren(loadEarlier, (first > 0 || (first === 0 && result.parent)) && button("Earlier events", async () => {
      const earlierPage = await get(`${path}/events?before=${first}`);
      [first, rows] = [earlierPage.first || (first ? 0 : -1), [...earlierPage.rows, ...rows]];
      renderTimeline();
    }));
  }

  const selectEvent = (id) => get(`${path}/events/${encodeURIComponent(id)}`).then(renderDetail, (error) => showNotice(error.message));

  const measureInput = h("input", { size: hasMembers ? 20 : 12, placeholder: result.issue ? "utility" : hasMembers ? "module:function" : "story_q" });

  function renderDetail({ event, is_message, causes, calls, state_change }) {
    lanes.querySelectorAll("[data-id]").forEach((element) => element.setAttribute("aria-pressed", element.dataset.id === event.id));
    const isCall = event.type === "call", { type, ...fields } = event.body;
    const programEditor = isProgram && createProgramEditor(event, calls);
    const editor = h("textarea", { rows: 8, "aria-label": "Edit", spellcheck: "false" }, programEditor?.text ?? (isCall ? event.body.outcome.text ?? "" : formatJson(fields)));
    const hint = programEditor?.hint ?? (isCall && "Change the answer, or leave it to draw a new one.");
    function buildInterventions() {
      if (programEditor) return programEditor.buildInterventions(editor.value === editor.defaultValue ? null : editor.value);
      if (isCall) return { do: [{ do: editor.value === editor.defaultValue ? "resample" : "force", event: event.id, ...(editor.value !== editor.defaultValue && { text: editor.value }) }] };
      const changedFields = Object.fromEntries(Object.entries(JSON.parse(editor.value)).filter(([name, value]) => formatJson(value) !== formatJson(fields[name])));
      if (["said", "told"].includes(type) && changedFields.text) return { do: [{ do: "say", text: changedFields.text }], at: event.turn };
      return Object.keys(changedFields).length ? { do: [{ do: "edit", event: event.id, set: changedFields }] } : { at: event.id };
    }
    setChildren(detail, h("h2", {}, `${event.id} · ${event.role} · ${event.tool_call ? "tool call" : formatName(event.type)}`),
      (isProgram ? programEditor : is_message || isCall) ? [editor, hint && h("small", {}, hint),
        h("p.tools", {}, button("Fork and compare", () => forkAndCompare(buildInterventions()), "main"), button("Estimate the effect", () => estimateEffect({ ...buildInterventions(), on: measureInput.value || null })))]
        : h("pre", {}, formatJson(fields)),
      calls.map(({ purpose, model, answer, prompt, latency_s, tool_call, tool_requests }) => tool_call ? [
        h("h3", {}, purpose), h("p", {}, `${answer.status} in ${latency_s.toFixed(2)} s${tool_call.kind ? ` · ${tool_call.kind}` : ""}`), renderToolCall(tool_call)] : [
        h("h3", {}, `${purpose} on ${model}`),
        h("p", {}, `${answer.status} in ${latency_s.toFixed(2)} s · ${answer.input_tokens ?? "?"} tokens in, ${answer.output_tokens ?? "?"} out${answer.is_estimate ? " (estimated)" : ""} · ${answer.cost_usd === undefined ? "cost unknown" : `$${answer.cost_usd.toFixed(4)}`}`),
        Object.entries(prompt).map(([name, text]) => createDetails(`Prompt: ${name}`, text)), answer.more?.reasoning && createDetails("Reasoning", answer.more.reasoning), tool_requests.map(renderToolRequest),
        (answer.text || tool_requests.length === 0) && createDetails("Raw answer", answer.text ?? answer.detail ?? "")]),
      state_change.length > 0 && createDetails(`What ${event.role} came to know in this turn`, state_change.map((change) => `${change.path}: ${JSON.stringify(change.a)} → ${JSON.stringify(change.b)}`).join("\n")),
      h("h3", {}, "Caused by"),
      h("ol.causes", {}, causes.slice(0, -1).reverse().slice(0, 12).map((row) => h("li", {}, button(row.id, () => selectEvent(row.id)), ` ${row.id.includes(`.${row.role}.`) ? "" : `${row.role}: `}${formatRowType(row)}`))));
    detail.scrollIntoView({ block: "nearest" });
  }

  function showFinding(...parts) {
    resolveKinds?.(null); // this replaces any open form of tool kinds
    setChildren(findings, h("section.finding", {}, parts));
    findings.scrollIntoView({ block: "nearest" });
  }

  // Post to an endpoint that forks. While it refuses undeclared tools, ask for their kinds and post again.
  async function postWithToolKinds(endpoint, body) {
    try {
      return await post(`${path}/${endpoint}`, { ...body, tools: toolKinds });
    } catch (error) {
      if (!error.undeclaredTools?.length) throw error;
      const kinds = await new Promise((resolve) => {
        showFinding(createKindsForm(error.undeclaredTools, (result) => { setChildren(findings); resolve(result); }, isProgram));
        resolveKinds = resolve;
      });
      if (!kinds) throw new Error("Cancelled. Nothing was run.");
      Object.assign(toolKinds, kinds);
      return postWithToolKinds(endpoint, body);
    }
  }

  async function forkAndCompare(interventions) {
    const fork = await postWithToolKinds("fork", interventions);
    await showComparison(episode, fork, ["This episode", "The fork"]);
  }

  async function showComparison(parent, fork, [parentLabel, forkLabel]) {
    const diff = await get(`episodes/${parent}/diff/${fork.episode}`);
    const renderEntries = (entries) => entries.map((entry) => h("p", {}, h("b", {}, `${entry.speaker} `), entry.text));
    const formatScore = (side) => side.scores?.story_q.toFixed(2) ?? side.verdict?.score.toFixed(2) ?? side.status;
    showFinding(h("h2", {}, "Both branches"), h("p", {}, "Fork ", episodeLink(fork.episode), `: ${fork.status}, ${fork.model_calls} calls made, ${fork.calls_reused} reused. `,
      diff.identical ? "Every message is the same." : `They part at ${diff.first_divergence.event}.`),
      [...(fork.unapplied ?? []).map((text) => `Not applied: ${text}`), ...(fork.warnings ?? [])].map((text) => h("p", { role: "alert" }, text)),
      diff.first_request && createDetails(`The first request that differs, from ${diff.first_request.role}`, diff.first_request.diff),
      (diff.transcript.length > 0 || diff.tool_calls.length === 0) && table(["Turn", `${parentLabel} (${formatScore(diff.a)})`, `${forkLabel} (${formatScore(diff.b)})`], diff.transcript.map((pair) => [pair.turn, renderEntries(pair.a), renderEntries(pair.b)])),
      diff.tool_calls.length > 0 && [h("h3", {}, "Tool calls that differ"),
        table(["Turn", parentLabel, forkLabel], diff.tool_calls.map(({ turn, a, b }) => [turn, ...[a, b].map((call) => (call ? renderToolCall(call) : "No such call"))]))]);
  }

  async function estimateEffect(interventions) {
    const { forecast } = await postWithToolKinds("effect", { ...interventions, dry_run: true });
    const cost = forecast.cost_usd === null ? "an unknown cost" : `$${forecast.cost_usd.toFixed(2)}`;
    if (!forecast.is_free && !confirm(`This takes up to ${forecast.calls} model calls, at ${cost}${forecast.tool_calls ? `, and really runs your tools about ${forecast.tool_calls} times` : ""}. Go on?`)) return;
    const effect = await postWithToolKinds("effect", interventions);
    showFinding(h("h2", {}, `Effect on ${effect.on}`), h("p", {}, h("b", {}, formatSigned(effect.effect)), ` with a 95% interval of ${formatSigned(effect.low)} to ${formatSigned(effect.high)}, from ${effect.samples} pairs; ${effect.failed_samples} failed.`),
      effect.detectable_effect !== null && h("p", {}, `This run could detect a change of about ${effect.detectable_effect.toFixed(2)}.`),
      effect.failure_bounds && h("p", { role: "alert" }, `Depending on what the failed runs would have scored, the effect is between ${effect.failure_bounds.map(formatSigned).join(" and ")}.`),
      effect.stand_in && h("p", {}, "The offline stand-in took part, so this says nothing about any real model."));
  }

  function showFeedbackForm(previous) {
    const submit = async ({ text, about }) => showFeedbackForm({ text, ...(await post(`${path}/feedback`, { text, about: about ? [about] : [] })) });
    const signals = previous && Object.entries(previous.outcome).map(([name, value]) => `${formatName(name)} ${value}`).join(", ");
    showFinding(h("h2", {}, "Feedback"),
      previous && h("p", { role: "status" }, `It is kept. Signals: ${signals || "none"}. It is about: ${previous.about.map(formatName).join(", ") || "nothing that was recognised"}.`,
        previous.failure && ` The model could not read it (${previous.failure}), so keywords did.`),
      form(submit, field("How did it go?", h("textarea", { name: "text", rows: 3, required: true, maxlength: 10000 }, previous?.text ?? "")),
        previous?.subjects.length > 0 && field("It is also about", h("select", { name: "about" }, ["", ...previous.subjects].map((subject) => h("option", { value: subject }, formatName(subject))))),
        h("button.main", {}, "Send")));
  }

  async function runAttribution() {
    if (result.model_calls && !result.stand_in && !confirm(`This runs forks up to the Critic's budget, each with up to ${result.model_calls} model calls. Go on?`)) return;
    const attribution = await postWithToolKinds("attribute", { on: measureInput.value || null }), shares = Object.entries(attribution.responsibility).filter(([, share]) => share >= 0.005);
    const formatPreventability = (name) => name in attribution.preventability && `${formatSigned(attribution.preventability[name])} (${attribution.preventability_intervals[name].map(formatSigned).join(" to ")})`;
    showFinding(h("h2", {}, `The Critic: ${attribution.needs_human_review ? "not clear" : attribution.causes.map(formatName).join(", ") || "no single cause"}`),
      h("p", {}, `Confidence ${attribution.confidence.toFixed(2)}, from ${attribution.replays} replays. ${attribution.note}`),
      attribution.culprits.length > 0 && table(["Event", "Role", "At fault", "Gain from correcting it"], attribution.culprits.map(({ event, role, kind, tool, excerpt, effect, interval }) =>
        [button(event, () => selectEvent(event)), role, [`${formatName(kind)}${tool ? ` of ${tool}` : ""} `, excerpt && h("q", { dir: "auto" }, excerpt)],
          effect !== null && `${formatSigned(effect)}${interval ? ` (${interval.map(formatSigned).join(" to ")})` : ""}`])),
      table(["Factor", "Responsibility", "Preventable", "Evidence"], shares.map(([name, share]) =>
        [formatName(name), share.toFixed(2), formatPreventability(name), attribution.forks.filter((fork) => fork.factors?.join() === name).slice(0, 1).map((fork) => episodeLink(fork.episode))])));
  }

  setChildren(status, statusBadge(result.status));
  setChildren(page, h("div.bench", {}, h("section", {}, h("h1", { dir: "auto" }, result.title ?? episode, " ", status),
    h("p.tools", {}, h("code", {}, episode), result.parent && [h("span", {}, "fork of ", episodeLink(result.parent)),
      button("Show what differs", () => showComparison(result.parent, result, ["The parent", "This fork"]))], renderTags(result.tags), result.reason, loadEarlier,
      h("label", {}, h("input", { type: "checkbox", onchange: (event) => { onlyFaults = event.target.checked; renderTimeline(); } }), " Only failures"),
      !isProgram && h("a", { href: `#/play/${episode}` }, "Read it"), h("label", {}, "Measure on ", measureInput), button("Add feedback", () => showFeedbackForm()), button("Ask the Critic", runAttribution)), findings, lanes), detail));
  renderTimeline();
  await followStream(`${path}/stream`, signal, (data) => {
    if (data.status) return setChildren(status, statusBadge(data.status));
    rows.push(data);
    redrawTimer ||= setTimeout(renderTimeline, 100);
  }, { from: first + rows.length });
}
