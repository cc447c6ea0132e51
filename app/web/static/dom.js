// DOM builders. A string child becomes a text node, so text from a user or a model is never parsed as HTML.

export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value || value === 0) element.setAttribute(key, value === true ? "" : value);
  }
  return setChildren(element, ...children);
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(3).filter((child) => child || child === 0));
  return element;
}

export function showNotice(message) {
  Object.assign(document.getElementById("notice"), { textContent: message, hidden: !message });
}

// If the focused element was removed, focus the first control in `element`.
export function restoreFocus(element) {
  if (document.activeElement === document.body) element.querySelector("textarea, input, button")?.focus({ preventScroll: true });
}

// Wrap `handler` to display its errors and to ignore events while it runs, so that a double click submits once.
export function createHandler(handler) {
  let isBusy = false;
  return async (event) => {
    event?.preventDefault();
    if (isBusy) return;
    isBusy = true;
    const source = event?.currentTarget;
    source?.setAttribute("aria-busy", "true");
    showNotice("");
    try {
      await handler(event);
    } catch (error) {
      showNotice(error.message);
    } finally {
      isBusy = false;
      source?.removeAttribute("aria-busy");
    }
  };
}

export const button = (label, handler, className = "plain") => h(`button.${className}`, { type: "button", onclick: createHandler(handler) }, label);
export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);
export const form = (onSubmit, ...children) =>
  h("form", { onsubmit: createHandler((event) => onSubmit(Object.fromEntries(new FormData(event.target)))) }, children);
export const formatName = (name) => name.replaceAll("_", " ");
export const renderParagraphs = (text) => text.split(/\n+/).map((paragraph) => h("p", { dir: "auto" }, paragraph));

export const table = (headings, rows) =>
  h("div.scrolls", {}, h("table", {}, h("thead", {}, h("tr", {}, headings.map((heading) => h("th", {}, heading)))),
    h("tbody", {}, rows.map((row) => h("tr", {}, row.map((cell) => h("td", { dir: "auto" }, cell)))))));

// Render `html` from a model or a report with no origin and no network. `onAction` is called only after a user gesture in the frame.
export function createSandboxedFrame(title, html, signal, onAction) {
  const frame = h("iframe", { src: "frame.html", sandbox: "allow-scripts", loading: "lazy", title });
  frame.addEventListener("load", () => frame.contentWindow.postMessage(html, "*"));
  addEventListener("message", ({ source, data }) => {
    const isUserInitiated = navigator.userActivation?.isActive !== false && document.activeElement === frame;
    if (source === frame.contentWindow && isUserInitiated) onAction?.(String(data.action).slice(0, 300));
  }, { signal });
  return frame;
}
