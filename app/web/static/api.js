// The HTTP API client. The token arrives in the URL fragment, which is never sent to a server or in a Referer header.

const STUDY_ROUTE = "#/study";
export const isParticipantToken = (token) => token.includes(".");
export const getToken = () => sessionStorage.getItem("token") ?? localStorage.getItem("token") ?? "";

export const formatLink = (token) => `${location.origin}${location.pathname}#token=${token}`;

export function clearToken() {
  for (const storage of [sessionStorage, localStorage]) storage.removeItem("token");
}

// Participants may share a browser, so their token lasts only while this tab stays on STUDY_ROUTE.
export function updateToken() {
  const linkToken = location.hash.match(/^#token=(.+)/)?.[1];
  if (isParticipantToken(localStorage.getItem("token") ?? "")) localStorage.removeItem("token"); // stored by an earlier version
  if (linkToken) {
    clearToken();
    sessionStorage.setItem("token", linkToken);
    if (!isParticipantToken(linkToken)) localStorage.setItem("token", linkToken);
    history.replaceState(null, "", isParticipantToken(linkToken) ? STUDY_ROUTE : "#/");
  }
  if (isParticipantToken(getToken()) && location.hash !== STUDY_ROUTE) clearToken();
}

async function request(method, path, { headers, ...options }) {
  const sentToken = getToken();
  const response = await fetch(`api/${path}`, { method, headers: { Authorization: `Bearer ${sentToken}`, ...headers }, ...options }).catch((error) => {
    throw error instanceof TypeError ? new Error("The server is out of reach. Nothing is lost: try again in a moment.") : error;
  });
  if (response.ok) return response;
  const { error, undeclared_tools } = await response.json().catch(() => ({ error: "The server could not do that." }));
  if (response.status === 401 && isParticipantToken(sentToken) && sentToken === getToken()) dispatchEvent(new CustomEvent("linkrejected", { detail: error }));
  throw Object.assign(new Error(error), { status: response.status, undeclaredTools: undeclared_tools });
}

export const get = async (path) => (await request("GET", path, {})).json();
export const post = async (path, body = {}) => (await request("POST", path, { body: JSON.stringify(body) })).json();
export const remove = (path) => request("DELETE", path, {});

// Read server-sent events until the episode is completed. After a disconnection, reconnect with Last-Event-ID.
export async function followStream(path, signal, onData, { from = "", onConnected } = {}) {
  let position = from, isCompleted = false;
  while (!signal.aborted && !isCompleted) {
    try {
      const response = await request("GET", path, { headers: { "Last-Event-ID": position }, signal });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      onConnected?.();
      for (let buffer = "", chunk; !(chunk = await reader.read()).done; ) {
        const blocks = (buffer + chunk.value).split("\n\n");
        buffer = blocks.pop();
        for (const lines of blocks.map((block) => block.split("\n"))) {
          const data = JSON.parse(lines.at(-1).slice("data: ".length));
          if (lines.length > 1) position = lines[0].slice("id: ".length);
          isCompleted = data.status === "completed";
          onData(data);
        }
      }
    } catch (error) {
      if (error.status < 429) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, 500));
  }
}
