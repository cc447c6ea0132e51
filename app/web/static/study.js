// The participant's pages of a blind study.

import { get, post } from "./api.js";
import { button, form, h, renderParagraphs, restoreFocus, setChildren, showNotice } from "./dom.js";
import { createStartForm, showPlayPage } from "./play.js";

const STATEMENTS = {
  relevance: "It spoke to what I brought",
  coherence: "It hung together",
  empathy: "It understood how I felt",
  surprise: "It surprised me",
  engagement: "It held my attention",
  complexity: "It had depth",
  character_shaping: "Its characters felt real",
  satisfaction: "I am satisfied with it",
  perceived_quality: "It was a good story",
  process_helpfulness: "Taking part in it helped me",
  reuse_intent: "I would play this storyteller again",
};

const MISSING_BOUNDARIES_NOTICE = "One of your earlier stories was deleted or cannot be read, and what you asked it to stay away from was kept only there. " +
  "If any of that is not listed here, please enter it again below.";

export async function showStudyPage(page, signal) {
  let stepController = new AbortController(), about = "", boundaries = "";
  const refresh = async () => render(await get("study"));
  const submitAnswer = async (progress, body) => render(await post("study/answer", { place: progress.place, ...body }));

  const beginStory = async ({ missing_story_count }, request) => {
    [about, boundaries] = [request.about, request.boundaries.join(",")];
    try {
      render(await post("study/begin", { ...request, missing_story_count }));
    } catch (error) {
      if (error.status === 409) await refresh();
      throw error;
    }
  };
  const onDeleted = () => {
    about = boundaries = "";
    return refresh();
  };
  const withdraw = async () => {
    if (!confirm("Leave the study, and delete your stories and answers for good?")) return;
    stepController.abort();
    await post("study/withdraw").finally(refresh);
  };

  function createTools({ step, stories, place, can_undo }) {
    const canWithdraw = step === "withdrawn" ? stories : step !== "consent";
    return h("section.book", {}, h("p.tools", {},
      can_undo && button("Undo my last answer", async () => render(await post("study/undo", { place }))),
      canWithdraw && button("Withdraw and delete my data", withdraw)),
      h("p.progress", {}, "On a shared computer, sign out before you leave. Closing the tab does not protect your link."));
  }

  function createRatingForm(progress) {
    const createScale = (name) => h("fieldset", {}, h("legend", {}, STATEMENTS[name]),
      h("span.marks", {}, [1, 2, 3, 4, 5].map((mark) => h("label", {}, h("input", { type: "radio", name, value: mark, required: true }), ` ${mark}`))));
    const submit = (values) => submitAnswer(progress, { marks: Object.fromEntries(Object.entries(values).map(([name, mark]) => [name, Number(mark)])) });
    return form(submit, h("h2", {}, "How was it?"), h("p", {}, "1 is not at all, and 5 is very much."), progress.dimensions.map(createScale), h("button.main", {}, "Send my ratings"));
  }

  function render(progress) {
    stepController.abort();
    stepController = new AbortController();
    scrollTo(0, 0);
    const counter = h("p.progress", {}, `${progress.place + 1} of ${progress.of}`);
    if (progress.step === "story") {
      const story = h("div"), ratingSection = h("section.book");
      setChildren(page, h("section.book", {}, counter), story, ratingSection, createTools(progress));
      // The server decides whether the story can be rated. If it is unreachable, it decides when the ratings are sent.
      const onEnd = async () => {
        const latest = await get("study").catch(() => progress);
        if (!ratingSection.isConnected || ratingSection.childElementCount) return;
        if (latest.episode === progress.episode) restoreFocus(setChildren(ratingSection, createRatingForm(progress)));
        else render(latest);
      };
      return void showPlayPage(story, AbortSignal.any([signal, stepController.signal]), progress.episode, { inStudy: true, onEnd, onDeleted }).catch((error) => showNotice(error.message));
    }
    const { person, world, plan_a, plan_b } = progress.pair ?? {};
    const steps = {
      consent: () => [h("h1", {}, "Before you begin"), renderParagraphs(progress.consent), button("I agree to take part", async () => render(await post("study/consent")), "main")],
      begin: () => [counter, h("h1", {}, "A new storyteller"),
        progress.boundaries && h("p", { dir: "auto" }, `Your earlier boundaries still apply: ${progress.boundaries.join("; ")}`),
        progress.missing_story_count && h("p.safety", { role: "alert" }, MISSING_BOUNDARIES_NOTICE),
        createStartForm((request) => beginStory(progress, request), { about, boundaries })],
      pair: () => [counter, h("h1", {}, "Which plan suits them better?"), h("p.said", { dir: "auto" }, person), h("p.progress", {}, world),
        h("div.sides", {}, [["a", plan_a], ["b", plan_b]].map(([side, plan]) => h("div", {}, h("p", { dir: "auto" }, plan), button(`Plan ${side.toUpperCase()}`, () => submitAnswer(progress, { preferred: side }), "main")))),
        h("p", {}, button("They are as good", () => submitAnswer(progress, { preferred: "tie" })))],
      done: () => [h("h1", {}, "Thank you"), h("p", {}, "Your answers are in. You can sign out now.")],
      withdrawn: () => [h("h1", {}, "You have withdrawn"),
        h("p", {}, progress.stories ? "Your answers no longer count, but a story could not be deleted. Please try again, or tell the researcher." : "Your stories and answers have been deleted.")],
    };
    const failureNotice = progress.previous_failed && h("p", { role: "status" }, "The last story had a technical problem, so it is not rated.");
    setChildren(page, h("section.book", {}, failureNotice, steps[progress.step]()), createTools(progress));
    if (progress.step === "begin") restoreFocus(page);
  }

  await refresh();
}
