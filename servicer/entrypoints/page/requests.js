// The list of requests, its filter, and a request's whole record.

const NO_REQUESTS = { "": "No requests yet.", failed: "No request has failed.", slow: "No request was slow." };
const STALL_S = 4;
const NOTABLE_MISS_TOKENS = 256;
let listed = [];

const recordKey = (record) => `${record.request_received_timestamp_s} ${record.request_id}`;

function requestRows(record) {
  const number = (text, extra = "") => html("td", { class: `number ${extra}` }, text);
  const nodes = record.nodes.join(record.failovers ? " → " : ", ");
  const tone = TONES[record.outcome];
  const miss = record.cache_miss_reason;
  const hasStalled = record.priority !== "background" && record.longest_gap_s > STALL_S;
  const note = record.cause ?? [
    hasStalled && `It stalled for ${duration(record.longest_gap_s)}.`,
    miss?.missed_tokens >= NOTABLE_MISS_TOKENS && fieldText("cache_miss_reason", miss),
  ].filter(Boolean).join(" ");
  return html("tbody", { "data-key": recordKey(record), tabindex: 0, title: "Show the whole record" },
    html("tr", {},
      html("td", { class: "quiet" }, clock(record.request_received_timestamp_s)),
      html("td", { class: "wide" },
        html("code", { class: "id" }, record.request_id), html("span", { class: "quiet" }, record.front)),
      html("td", { class: "wide clip" }, record.caller ?? NOTHING),
      html("td", { class: `outcome ${tone}` }, record.outcome),
      html("td", { class: "wide clip" }, nodes || NOTHING),
      number(whole(record.prompt_tokens), "wide"),
      number(`${Math.floor(100 * record.cache_hit_rate)}%`, "wide"),
      number(whole(record.completion_tokens), "wide"),
      number(fieldText("_rate", record.spec_decoding_acceptance_rate), "wide"),
      number(duration(record.queued_s), "wide"),
      number(duration(record.time_to_first_token_s)),
      number(speed(record.decode_tokens_per_s))),
    note && html("tr", {}, html("td", { class: `cause ${record.cause ? tone : "warn"}`, colspan: 12 }, note)));
}

function fieldText(name, value) {
  if (value === null || value === "" || value.length === 0) return NOTHING;
  if (name === "cache_miss_reason") return `${plural(value.missed_tokens, "token")} missed the cache. ${value.detail}`;
  if (name.endsWith("timestamp_s")) return clock(value);
  if (name === "decode_tokens_per_s") return speed(value);
  if (name.endsWith("_s")) return duration(value);
  if (name.endsWith("_rate")) return `${Math.floor(100 * value)}%`;
  return [value].flat().join(", ");
}

function showRecord(key) {
  const record = listed.find((record) => recordKey(record) === key);
  if (!record) return;
  $("#record").dataset.key = key;
  const { outcome, cause, ...rest } = record;
  show($("#record dl"), Object.entries({ outcome, cause, ...rest }).map(([name, value]) =>
    html("div", {},
      html("dt", {}, name.replace(/(_timestamp|(?<!_per))_s$/, "").replaceAll("_", " ")),
      html("dd", {}, fieldText(name, value)))));
}

function showRequests(records) {
  listed = records;
  show($("#requests"), [$("#requests thead").cloneNode(true), ...records.map(requestRows)]);
  say($("#no-requests"), NO_REQUESTS[$("#only").value]);
  $("#no-requests").hidden = records.length > 0;
  if ($("#record").open) showRecord($("#record").dataset.key);
}

function openRecord(event) {
  const row = event.target.closest("tbody");
  if (!row) return;
  event.preventDefault();
  showRecord(row.dataset.key);
  $("#record").showModal();
}

// A drag that selects text also ends in a click.
$("#requests").addEventListener("click", (event) => getSelection().isCollapsed && openRecord(event));
$("#requests").addEventListener("keydown", (event) => event.key === "Enter" && openRecord(event));
$("#record").addEventListener("click", (event) => event.target === $("#record") && $("#record").close());
$("#close").addEventListener("click", () => $("#record").close());
