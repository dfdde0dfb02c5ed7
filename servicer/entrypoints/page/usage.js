// The usage card: a bar for each day, divided among the keys, and a table of the keys' totals.

const USAGE_REFRESH_MS = 5000;
const KEY_TONES = ["busy", "second", "good", "warn", "bad"];
const DAY_MS = 86400000;
let usageDue = 0;

const tokensOf = (row) => row.prompt_tokens + row.completion_tokens;
const sum = (rows, read) => rows.reduce((total, row) => total + read(row), 0);
const compact = (value) => value.toLocaleString("en", { notation: "compact" });

// The keys that used the most come first. Only those have a colour of their own.
function usageByKey(rows) {
  return [...new Set(rows.map((row) => row.caller))]
    .map((name) => ({ name: name ?? "No name", rows: rows.filter((row) => row.caller === name) }))
    .sort((a, b) => sum(b.rows, tokensOf) - sum(a.rows, tokensOf))
    .map((key, rank) => ({ ...key, tone: KEY_TONES[rank] ?? "idle" }));
}

function drawUsage(canvas, { since, until, data }, keys) {
  const length = (Date.parse(until) - Date.parse(since)) / DAY_MS + 1;
  const days = Array.from({ length }, (_, n) => new Date(Date.parse(since) + n * DAY_MS).toISOString().slice(0, 10));
  const on = (rows, day) => sum(rows.filter((row) => row.day === day), tokensOf);
  const ceiling = roundUp(Math.max(10, ...days.map((day) => on(data, day))));
  const { left, right, y, shapes } = plotFrame(canvas, ceiling, compact, since, until);
  const pitch = (right - left) / length;
  days.forEach((day, index) => {
    let below = 0;
    for (const { name, rows, tone } of keys) {
      const tokens = on(rows, day);
      if (!tokens) continue;
      const box = { x: left + pitch * (index + 0.15), width: pitch * 0.7, y: y(below + tokens), height: y(0) - y(tokens) };
      shapes.push(svg("rect", { class: tone, ...box }, svg("title", {}, `${day}, ${name}: ${plural(tokens, "token")}`)));
      below += tokens;
    }
  });
  show(canvas, [svg("svg", { "aria-hidden": true }, ...shapes)]);
}

function usageRow({ name, rows, tone }) {
  const total = (field, extra = "") => html("td", { class: `number ${extra}` }, whole(sum(rows, (row) => row[field])));
  const models = [...new Set(rows.map((row) => shortName(row.model)))].join(", ");
  return html("tr", {},
    html("td", { class: "clip" }, html("i", { class: `swatch ${tone}` }), name),
    html("td", { class: "wide clip", title: models }, models),
    total("requests"), total("prompt_tokens"), total("cached_tokens", "wide"), total("completion_tokens"));
}

function showUsage(usage, emptyText) {
  const keys = usageByKey(usage?.data ?? []);
  $("#usage .canvas").hidden = $("#usage table").hidden = !keys.length;
  $("#usage .empty").hidden = keys.length > 0;
  say($("#usage .empty"), emptyText);
  show($("#usage tbody"), keys.map(usageRow));
  if (keys.length) drawUsage($("#usage .canvas"), usage, keys);
  else show($("#usage .canvas"), []);
}

function forgetUsage() {
  usageDue = 0;
  showUsage(null, "");
}

// Its failure, as with a full disk, is shown in the card, and leaves the rest of the page alone.
async function refreshUsage() {
  if (Date.now() < usageDue) return;
  const due = (usageDue = Date.now() + USAGE_REFRESH_MS);
  const period = $("#period").value;
  const [usage, text] = await fetchJson(period ? `v1/usage?since=${period}` : "v1/usage").then(
    (found) => [found, "Nothing was served in this period."],
    (error) => [null, error.message],
  );
  if (due === usageDue) showUsage(usage, text);
}

$("#period").addEventListener("change", () => {
  usageDue = 0;
  refreshUsage();
});
