// The chat box, which streams from /v1/chat/completions.

const CHAT_ITEM = "mlx-fleet-chat";

// Each turn is a question with its images, and what is shown of its reply.
let turns = [];
let pasted = []; // the data URLs of the images that go with the next message
let replying = null; // the AbortController of the reply in progress
let chatModels = [];
let isRestored = false;
let restoredModel = ""; // chosen once the models are listed

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      const chunk = JSON.parse(line.slice(5));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended.");
}

// The view follows new text, unless the reader has scrolled up.
function following(change) {
  const view = $("#conversation");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

function messagesOf(turn) {
  if (turn.isUnsent) return [];
  const images = turn.images.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: images.length ? [...images, { type: "text", text: turn.text }] : turn.text };
  return turn.answer ? [question, { role: "assistant", content: turn.answer }] : [question];
}

// Adds a turn to the view, and returns the function that shows a change of it.
function addTurn(turn) {
  const question = html("div", { class: "message user" }, ...turn.images.map((src) => html("img", { src, alt: "Your image" })), turn.text);
  const [thinking, answer, footnote] = [html("p", { class: "thinking" }), html("div", { class: "answer" }), html("p", {})];
  const update = (change) => following(() => {
    Object.assign(turn, change);
    if (turn.isUnsent) question.remove();
    show(thinking, turn.thinking ? [new Text(turn.thinking)] : []);
    show(answer, markdown(turn.answer));
    say(footnote, turn.footnote);
    footnote.className = `footnote ${turn.tone}`;
  });
  turns.push(turn);
  $("#conversation").append(question, html("div", { class: "message assistant" }, thinking, answer, footnote));
  update({});
  $("#conversation").scrollTop = $("#conversation").scrollHeight;
  return update;
}

async function streamReply(turn, update) {
  const began = performance.now();
  const response = await request("v1/chat/completions", {
    method: "POST",
    signal: replying.signal,
    body: JSON.stringify({
      model: $("#model").value, messages: turns.flatMap(messagesOf),
      stream: true, stream_options: { include_usage: true },
    }),
  });
  let firstToken = null;
  let isCutOff = false;
  for await (const { choices, usage } of chunksOf(response)) {
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    isCutOff ||= choices[0]?.finish_reason === "length";
    if (reasoning || content) {
      firstToken ??= (performance.now() - began) / 1000;
      update({ thinking: turn.thinking + (reasoning ?? ""), answer: turn.answer + (content ?? ""), footnote: "" });
    }
    if (usage) {
      const mark = isCutOff ? "Cut off at the length limit · " : "";
      const footnote = `${mark}${plural(usage.completion_tokens, "token")} · first in ${duration(firstToken)}`;
      update({ footnote, tone: isCutOff ? "warn" : "" });
    }
  }
}

function setDraft(text) {
  const box = $("#message");
  if (box.value !== text) box.value = text;
  following(() => {
    box.style.height = "auto";
    if (text) box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
  });
}

function setPasted(urls) {
  pasted = urls;
  const buttons = urls.map((url, index) => {
    const button = html("button", { class: "plain", type: "button", title: "Remove" }, html("img", { src: url, alt: "Remove this image" }));
    button.addEventListener("click", () => setPasted(pasted.toSpliced(index, 1)));
    return button;
  });
  following(() => $("#pasted").replaceChildren(...buttons));
}

function addImages(files) {
  for (const file of [...files].filter(({ type }) => type.startsWith("image/"))) {
    const reader = new FileReader();
    const conversation = turns;
    reader.addEventListener("load", () => conversation === turns && setPasted([...pasted, reader.result]));
    reader.readAsDataURL(file);
  }
}

function showChatModels(models) {
  chatModels = models;
  show($("#model"), models.map(modelOption));
  if (restoredModel) $("#model").selectedIndex = Math.max(0, models.findIndex(({ name }) => name === restoredModel));
  restoredModel = "";
  const seeing = models.filter(({ input_modalities: inputs }) => inputs?.includes("image")).map(({ name }) => name);
  $("#images").hidden = !seeing.length;
  $("#attach").hidden = !seeing.includes($("#model").value);
  say($("#images span"), $("#attach").hidden ? `For images, choose ${seeing.map(shortName).join(" or ")}.` : "or paste one");
}

async function send(text, images) {
  const conversation = turns; // Clear replaces the list, and a late fault must not touch the new one
  const turn = { text, images, thinking: "", answer: "", footnote: "Waiting…", tone: "" };
  const update = addTurn(turn);
  replying = new AbortController();
  say($("#send"), "Stop");
  try {
    await streamReply(turn, update);
  } catch (error) {
    const stopped = replying.signal.aborted;
    const isUnsent = !(stopped || turn.answer || turn.thinking);
    const cause = error instanceof TypeError ? "The server does not answer." : error.message;
    update(stopped ? { footnote: "Stopped" } : { footnote: `${isUnsent ? "Not sent" : "Cut off"}: ${cause}`, tone: "bad", isUnsent });
    if (isUnsent && conversation === turns) {
      setDraft([text, $("#message").value].filter(Boolean).join("\n"));
      setPasted([...images, ...pasted]);
    }
  }
  replying = null;
  say($("#send"), "Send");
}

function clearChat() {
  replying?.abort();
  turns = [];
  setPasted([]);
  $("#conversation").replaceChildren();
}

// The chat stays in this tab through a reload. Images are left out if the browser has no room for them.
function saveChat() {
  const kept = turns.map((turn) => (replying && turn === turns.at(-1) ? { ...turn, footnote: "Stopped" } : turn));
  const chat = { format: 1, turns: kept, draft: $("#message").value, pasted, model: $("#model").value };
  const withoutImages = (turn) => ({ ...turn, images: [], text: "[Image not kept]\n".repeat(turn.images.length) + turn.text });
  sessionStorage.removeItem(CHAT_ITEM);
  try {
    sessionStorage.setItem(CHAT_ITEM, JSON.stringify(chat));
  } catch {
    sessionStorage.setItem(CHAT_ITEM, JSON.stringify({ ...chat, turns: kept.map(withoutImages), pasted: [] }));
  }
}

// This waits until the server has let the tab in.
function restoreChat() {
  const chat = !isRestored && JSON.parse(sessionStorage.getItem(CHAT_ITEM));
  isRestored = true;
  if (chat?.format !== 1) return;
  restoredModel = chat.model;
  chat.turns.forEach(addTurn);
  setPasted(chat.pasted);
  setDraft(chat.draft);
}

$("#chat").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("#message").value.trim();
  if (replying) {
    replying.abort();
  } else if (content || pasted.length) {
    const images = pasted;
    setDraft("");
    setPasted([]);
    send(content, images);
  }
});

// Office programs put a picture of copied text beside the text, which is what was meant.
$("#message").addEventListener("paste", ({ clipboardData }) => {
  if (clipboardData.types.includes("text/html") && clipboardData.getData("text/plain")) return;
  addImages(clipboardData.files);
});

$("#attach").addEventListener("click", () => $("#files").click());
$("#files").addEventListener("change", ({ target }) => {
  addImages(target.files);
  target.value = "";
});
$("#model").addEventListener("change", () => showChatModels(chatModels));
// A phone may discard a hidden tab without any other event.
document.addEventListener("visibilitychange", () => document.hidden && isRestored && saveChat());
// The browser would otherwise end the reply as if the server had gone.
addEventListener("beforeunload", () => replying?.abort());
addEventListener("pagehide", () => isRestored && saveChat());

// The first click of two turns Send into Stop.
$("#send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
$("#message").addEventListener("input", (event) => setDraft(event.target.value));

$("#message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) $("#chat").requestSubmit();
});

$("#clear").addEventListener("click", clearChat);
