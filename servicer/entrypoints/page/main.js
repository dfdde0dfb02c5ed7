// Talks to the server: the key, and the refresh of the status report.

const REFRESH_MS = 1000;
// A tab in the background goes on looking, so that its title can tell of an outage.
const HIDDEN_REFRESH_MS = 5000;
const PATIENCE_MS = 5000;
const KEY_ITEM = "mlx-fleet-key";

let looks = 0; // only the latest look is shown

// Paths are relative, so the page also works under a reverse proxy's prefix.
async function request(path, options) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, param: body?.error?.param });
}

// Whoever uses this tab next must find nothing that was typed under this key.
function forgetCaller() {
  sessionStorage.removeItem(KEY_ITEM);
  forgetUsage();
  clearChat();
  setDraft("");
  saveChat();
}

function askForKey({ message, param }) {
  const wasRefused = sessionStorage.getItem(KEY_ITEM) !== null;
  const hasNoKeys = param === "api_keys";
  forgetCaller();
  showHealth(hasNoKeys ? "not let in" : "signed out", hasNoKeys ? "warn" : "idle", hasNoKeys ? message : "");
  say($("#summary"), "");
  say($("#sign-in-reason"), wasRefused ? message : "");
  $("#record").close();
  $("#agents").close();
  $("main").hidden = $("#show-agents").hidden = $("#sign-out").hidden = true;
  $("#sign-in").hidden = hasNoKeys;
  $("#key").focus();
}

async function fetchJson(path) {
  return (await request(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

async function refresh() {
  const look = ++looks;
  try {
    const only = $("#only").value;
    const report = await fetchJson("status");
    const records = only ? (await fetchJson(`v1/requests?only=${only}`)).data : report.recent_requests;
    if (look !== looks) return;
    $("#sign-in").hidden = true;
    $("#sign-out").hidden = !sessionStorage.getItem(KEY_ITEM);
    say($("#sign-out"), report.caller ? `Sign out ${report.caller}` : "Sign out");
    $("main").hidden = false;
    restoreChat();
    $("main").classList.remove("stale");
    showReport(report);
    $("#show-agents").hidden = !$("#model").value;
    showRequests(records);
    refreshUsage();
  } catch (error) {
    if (look !== looks) return;
    if (error.status === 401) return askForKey(error);
    $("main").classList.add("stale");
    showHealth("unreachable", "bad", error.status ? error.message : "The server does not answer. Trying again.");
  }
  setTimeout(() => look === looks && refresh(), document.hidden ? HIDDEN_REFRESH_MS : REFRESH_MS);
}

$("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY_ITEM, $("#key").value.trim());
  $("#key").value = "";
  forgetUsage();
  refresh();
});

$("#sign-out").addEventListener("click", () => {
  forgetCaller();
  refresh();
});

$("#only").addEventListener("change", refresh);
document.addEventListener("visibilitychange", () => !document.hidden && $("#sign-in").hidden && refresh());

refresh();
