// The player's page for a story or a life episode.

import { followStream, post, remove } from "./api.js";
import { button, createHandler, createSandboxedFrame, field, form, h, renderParagraphs, restoreFocus, setChildren, showNotice } from "./dom.js";

// Hard-coded, because a model cannot be relied on to give this notice when it is needed.
const SAFETY_NOTICE = "From Fabula, not the story: if you or someone else is in danger, call your local emergency number now. " +
  "findahelpline.com lists free, confidential crisis lines by country.";
const STOPPED_STATUSES = ["failed", "suspended", "set_aside"];

export function createStartForm(onStart, { withOptions = false, about = "", boundaries = "" } = {}) {
  const submit = ({ about, boundaries, kind, intake }) =>
    onStart({ about, boundaries: boundaries.split(/[,，;]/).filter((boundary) => boundary.trim()), kind, intake: intake && true });
  return form(submit,
    field("What is on your mind? A sentence or two is enough.", h("textarea", { name: "about", rows: 3, required: true, maxlength: 2000, autofocus: true }, about)),
    field("Is there anything to stay away from?", h("input", { name: "boundaries", value: boundaries, maxlength: 300, placeholder: "You can leave this empty" })),
    withOptions && h("p.options", {},
      h("label", {}, h("input", { type: "radio", name: "kind", value: "story", checked: true }), " A story"),
      h("label", {}, h("input", { type: "radio", name: "kind", value: "life" }), " Help with a plan"),
      h("label", {}, h("input", { type: "checkbox", name: "intake" }), " Ask me a few questions first")),
    h("button.main", {}, "Begin"));
}

export function showPlayPage(page, signal, episode, { inStudy = false, onEnd, onDeleted = () => (location.hash = "#/") } = {}) {
  const postAction = (name, body) => post(`plays/${episode}/${name}`, body);
  const pausedKey = `paused ${episode}`; // the logged status does not distinguish a player's pause from an idle timeout
  const state = { turn: 0, choices: [], isWaiting: true, ended: false, paused: pausedKey in sessionStorage, status: "running", cast: "story", intake: null };
  const seenIds = new Set();
  const title = h("h1", { dir: "auto" }), transcript = h("div.tale", { role: "log" }), draft = h("div.draft"), prompt = h("div.prompt");
  const scene = h("div"), clues = h("div"), tools = h("p.tools"), progress = h("p.progress", { role: "status" });
  const textInput = h("textarea", { rows: 2, maxlength: 4000, "aria-label": "What you say or do", placeholder: "What do you say or do?" });
  let progressText = "Setting the stage…", renderedKey = "", latestArtifact;

  async function say(text, finish = false) {
    if (!text.trim() || state.sentTurn === state.turn) return;
    state.sentTurn = state.turn;
    try {
      await postAction("say", { after: state.turn, text, finish });
    } catch (error) {
      state.sentTurn = null;
      throw error;
    }
    if (textInput.value === text) textInput.value = "";
  }
  const submitText = createHandler(() => say(textInput.value));
  textInput.addEventListener("keydown", (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && submitText(event));
  const resume = async () => { await postAction("go_on"); delete sessionStorage[pausedKey]; Object.assign(state, { paused: false, status: "running" }); render(); };

  function renderControls(mode) {
    const input = h("form.say", { onsubmit: submitText }, textInput, h("button.main", {}, "Send"));
    if (mode === "intake") {
      const submit = ({ keywords = "", ...answers }) => postAction("answer_intake", { answers: Object.values(answers), keywords: keywords.split(/[,，]/) });
      return form(submit, state.intake.questions.map((question, index) => field(question, h("input", { name: `q${index}` }))),
        field("Anything that you would like in it?", h("input", { name: "keywords", placeholder: state.intake.keywords.join(", ") })), h("button.main", {}, "Go on"));
    }
    if (mode === "readOnly") return h("p.progress", {}, "This is a participant's story. Only they can act in it.");
    if (mode === "paused") return [h("p", {}, "Paused. Nothing is lost."), button("Go on", resume, "main")];
    if (mode === "stopped") return [h("p", {}, `It could not go on just now. ${state.reason ?? ""}`), button("Try again", resume, "main")];
    if (mode === "ended") return h("p.end", { tabindex: "-1" }, "The end");
    return mode === "open" && [h("div.choices", {}, state.choices.map((choice) => button(choice, () => say(choice), "choice"))), input];
  }

  function render() {
    const mode = state.ended ? "ended" : state.isReadOnly ? "readOnly" : state.paused ? "paused" : STOPPED_STATUSES.includes(state.status) && state.isWaiting ? "stopped" : state.intake ? "intake" : state.isWaiting ? "waiting" : "open";
    progress.textContent = mode === "waiting" && !draft.childElementCount ? progressText : "";
    if (renderedKey === (renderedKey = `${mode} ${state.turn} ${state.cast} ${state.isReadOnly}`)) return;
    setChildren(prompt, renderControls(mode));
    const isStory = state.cast !== "life", isActive = !state.ended && !state.paused;
    if (state.isReadOnly) return void setChildren(tools, h("a", { href: `#/episode/${episode}` }, "Look inside"));
    setChildren(tools,
      isActive && button("Pause", async () => { await postAction("pause"); state.paused = sessionStorage[pausedKey] = true; setChildren(draft); render(); }),
      mode === "open" && isStory && button("Ask for the ending", () => say("I would like the story to end here.", true)),
      !state.ended && button("Leave", () => confirm("End it here, unfinished?") && postAction("leave")),
      !inStudy && state.turn > (isStory ? 0 : 1) && button("Rewind a turn", async () => (location.hash = `#/play/${(await postAction("rewind")).episode}`)),
      !inStudy && h("a", { href: `#/episode/${episode}` }, "Look inside"),
      button("Delete my story", async () => confirm("Delete this story and all its forks, for good?") && (await remove(`plays/${episode}`), onDeleted())));
    if (mode === "open" && matchMedia("(hover: hover)").matches && document.activeElement === document.body) textInput.focus({ preventScroll: true });
    if (["paused", "stopped", "intake"].includes(mode)) restoreFocus(prompt);
    if (mode === "ended" && document.activeElement === document.body) prompt.firstElementChild.focus({ preventScroll: true });
    if (mode === "ended") onEnd?.();
  }

  function renderArtifact(event) {
    const onAction = (action) => latestArtifact === event && state.cast !== "life" && !state.ended && postAction("use_artifact", { action }).catch((error) => showNotice(error.message));
    latestArtifact = event;
    return h("figure", {}, createSandboxedFrame(event.title, event.html, signal, onAction), h("figcaption", { dir: "auto" }, h("b", {}, event.title), ` ${event.text}`));
  }

  const EVENT_HANDLERS = {
    title: (event) => { title.textContent = event.title; setChildren(draft); progressText = "Building the world…"; },
    built: (event) => { progressText = `Built ${event.stage}…`; state.intake = null; },
    intake: (event) => (state.intake = event),
    world: (event) => setChildren(scene, h("h2", {}, "Scene"), h("p", { dir: "auto" }, `${event.place} · ${event.period}`), h("h2", {}, "Cast"),
      h("ul", {}, event.cast.map((character) => h("li", { dir: "auto" }, h("b", {}, character.name), ` ${character.role}`)))),
    clues: (event) => setChildren(clues, event.clues.length > 0 && [h("h2", {}, "Clues"), h("ul", {}, event.clues.map((clue) => h("li", { dir: "auto" }, clue)))]),
    draft: (event) => state.isWaiting && setChildren(draft, renderParagraphs(event.text)),
    said: (event) => { transcript.append(h("p.said", { dir: "auto" }, event.text)); Object.assign(state, { turn: event.turn, isWaiting: true }); progressText = "…"; },
    used: (event) => transcript.append(h("p.used", { dir: "auto" }, event.text)),
    artifact: (event) => transcript.append(renderArtifact(event)),
    reply: (event) => {
      setChildren(draft);
      transcript.append(h("div.reply", {}, renderParagraphs(event.text), event.lines.map((line) => h("p.line", { dir: "auto" }, h("b", {}, line.speaker), ` ${line.text}`)),
        event.danger && h("p.safety", { role: "alert" }, SAFETY_NOTICE)));
      Object.assign(state, { turn: event.turn, choices: event.choices, isWaiting: event.last, intake: null });
    },
    ended: () => { state.ended = true; setChildren(draft); },
    status: ({ status, reason, cast, read_only }) => {
      Object.assign(state, { status, reason, cast, isReadOnly: read_only });
      const needsResume = ["paused", "interrupted"].includes(status) && (state.isWaiting || state.ended) && !state.paused && !state.intake && !read_only;
      if (needsResume && state.canAutoResume) postAction("go_on").catch(() => {});
      state.canAutoResume &&= !needsResume;
    },
  };

  // Scroll once per batch of events, because each read of `scrollHeight` forces a layout of the whole story.
  let isScrollPending = false;
  function scrollToEnd(force) {
    if (isScrollPending) return;
    const shouldScroll = force || innerHeight + scrollY > document.body.scrollHeight - 160;
    isScrollPending = true;
    queueMicrotask(() => {
      isScrollPending = false;
      if (shouldScroll) tools.scrollIntoView({ block: "end" });
    });
  }

  setChildren(page, h("div.desk", {}, h("article.book", {}, title, transcript, draft, progress, prompt, tools), h("aside", {}, scene, clues)));
  return followStream(`plays/${episode}/stream`, signal, (event) => {
    if (event.id && seenIds.size === seenIds.add(event.id).size) return;
    if (!["status", "clues", "artifact"].includes(event.kind)) scrollToEnd(event.kind === "said"); // those arrive while the player reads a reply
    EVENT_HANDLERS[event.kind](event);
    render();
  }, { onConnected: () => (state.canAutoResume = true) });
}
