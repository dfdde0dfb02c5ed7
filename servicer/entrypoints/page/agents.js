// Shows the commands that start a coding agent against this server, for the chat's model.

async function showAgents() {
  const query = new URLSearchParams({
    url: new URL(".", location).href.replace(/\/$/, ""),
    model: $("#model").value,
  });
  const list = $("#agents .commands");
  list.replaceChildren();
  $("#agents").showModal();
  try {
    const { agents } = await fetchJson(`agents?${query}`);
    list.replaceChildren(...agents.map(({ title, script, warning }) =>
      html("section", {},
        html("h2", {}, title),
        html("p", { class: "cause warn" }, warning),
        html("pre", { class: "scroll", tabindex: 0 }, script))));
  } catch (error) {
    list.replaceChildren(html("p", { class: "cause bad" }, error.message));
  }
}

$("#show-agents").addEventListener("click", showAgents);
$("#agents button").addEventListener("click", () => $("#agents").close());
