// The chat box, which streams from /v1/chat/completions.

let messages = [];
let pasted = []; // the data URLs of the images that go with the next message
let replying = null; // the AbortController of the reply in progress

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

// What has arrived is in `reply`, also when this throws.
async function streamReply(conversation, reply, { thinking, answer, footnote }) {
  const began = performance.now();
  const response = await request("v1/chat/completions", {
    method: "POST",
    signal: replying.signal,
    body: JSON.stringify({
      model: $("#model").value, messages: conversation,
      stream: true, stream_options: { include_usage: true },
    }),
  });
  for await (const { choices, usage } of chunksOf(response)) {
    const delta = choices[0]?.delta ?? {};
    const reasoning = delta.reasoning_content ?? delta.reasoning;
    if (reasoning || delta.content) reply.firstToken ??= (performance.now() - began) / 1000;
    reply.isCutOff ||= choices[0]?.finish_reason === "length";
    following(() => {
      if (reasoning) thinking.append(reasoning);
      if (delta.content) show(answer, markdown(reply.text += delta.content));
      if (reply.firstToken !== null) say(footnote, "");
      if (usage) {
        const mark = reply.isCutOff ? "Cut off at the length limit · " : "";
        say(footnote, `${mark}${plural(usage.completion_tokens, "token")} · first in ${duration(reply.firstToken)}`);
        footnote.classList.toggle("warn", reply.isCutOff);
      }
    });
  }
}

function setDraft(text) {
  const box = $("#message");
  if (box.value !== text) box.value = text;
  box.style.height = "auto";
  if (text) box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
}

function setPasted(urls) {
  pasted = urls;
  $("#pasted").replaceChildren(...urls.map((url, index) => {
    const button = html("button", { class: "plain", type: "button", title: "Remove" }, html("img", { src: url, alt: "Remove this image" }));
    button.addEventListener("click", () => setPasted(pasted.toSpliced(index, 1)));
    return button;
  }));
}

async function send(text, images) {
  const content = images.length
    ? [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }] : text;
  const conversation = messages; // Clear replaces the list, and a late reply must not join the new one
  const reply = { text: "", firstToken: null, isCutOff: false };
  const question = html("div", { class: "message user" }, ...images.map((src) => html("img", { src, alt: "Your image" })), text);
  const parts = {
    thinking: html("p", { class: "thinking" }),
    answer: html("div", { class: "answer" }),
    footnote: html("p", { class: "footnote" }, "Waiting…"),
  };
  $("#conversation").append(question, html("div", { class: "message assistant" }, ...Object.values(parts)));
  $("#conversation").scrollTop = $("#conversation").scrollHeight;
  replying = new AbortController();
  say($("#send"), "Stop");
  conversation.push({ role: "user", content });
  try {
    await streamReply(conversation, reply, parts);
  } catch (error) {
    const stopped = replying.signal.aborted;
    const isUnsent = !stopped && reply.firstToken === null;
    const cause = error instanceof TypeError ? "The server does not answer." : error.message;
    following(() => say(parts.footnote, stopped ? "Stopped" : `${isUnsent ? "Not sent" : "Cut off"}: ${cause}`));
    parts.footnote.classList.toggle("bad", !stopped);
    if (isUnsent && conversation === messages) {
      conversation.pop();
      question.remove();
      setDraft([text, $("#message").value].filter(Boolean).join("\n"));
      setPasted([...images, ...pasted]);
    }
  }
  if (reply.text) conversation.push({ role: "assistant", content: reply.text });
  replying = null;
  say($("#send"), "Send");
}

function clearChat() {
  replying?.abort();
  messages = [];
  setPasted([]);
  $("#conversation").replaceChildren();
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
  for (const file of [...clipboardData.files].filter(({ type }) => type.startsWith("image/"))) {
    const reader = new FileReader();
    const conversation = messages;
    reader.addEventListener("load", () => conversation === messages && setPasted([...pasted, reader.result]));
    reader.readAsDataURL(file);
  }
});

// The first click of two turns Send into Stop.
$("#send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
$("#message").addEventListener("input", (event) => setDraft(event.target.value));

$("#message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) $("#chat").requestSubmit();
});

$("#clear").addEventListener("click", clearChat);
