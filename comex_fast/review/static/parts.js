// What the page's modules share. A user's text only ever goes into text nodes and attributes.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const shownLabel = (label) => label || "(no class)";
export const thumbnail = (photo) =>
  element("img", { loading: "lazy", src: `photo/small/${photo.id}`, alt: photo.path, title: photo.path, draggable: false });

async function replyTo(request) {
  const response = await request.catch(() => {
    throw new Error("The server does not answer. Start `comex-fast review` again, and its page shows what was saved.");
  });
  const content = await response.json().catch(() => ({}));
  if (response.status === 403) {
    throw new Error("This tab is from an earlier start of the review, and that was not saved. Open the address that `comex-fast review` printed last.");
  }
  if (!response.ok) throw new Error(content.error ?? `The server failed with status ${response.status}.`);
  return content;
}

export const get = (name, query = {}) => replyTo(fetch(`api/${name}?${new URLSearchParams(query)}`));
export const post = (name, fields = {}) =>
  replyTo(fetch(`api/${name}`, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(fields) }));

export let enlarged;

export function enlarge(photo) {
  enlarged = photo;
  // The same element would show the last photo until this one has loaded.
  $("large-photo").replaceWith(element("img", { id: "large-photo", src: `photo/large/${photo.id}`, alt: photo.path }));
  $("large-path").textContent = photo.path;
  $("large").showModal();
}

// Asks for a label until `save` takes it or the user cancels, so that a refused name is not typed twice.
// `save` gives true, false, or a warning. It is then called again as confirmed, if the label stays the same.
export function askForLabel(title, text, save, warning = "") {
  const dialog = $("prompt");
  $("prompt-title").textContent = title;
  $("typed").value = text;
  Object.assign($("surprise"), { textContent: warning && `${warning} Press OK again to do that.`, hidden: !warning });
  $("typed").oninput = () => ($("surprise").hidden = true);
  dialog.firstElementChild.onsubmit = async (event) => {
    if (event.submitter?.value === "") return;
    const typed = $("typed").value;
    const outcome = await save(typed, Boolean(warning) && typed === text);
    if (outcome !== true) askForLabel(title, typed, save, outcome || "");
  };
  dialog.showModal();
  $("typed").select();
}
