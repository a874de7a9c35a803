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
  if (!response.ok) throw new Error(content.error ?? `The server failed with status ${response.status}.`);
  return content;
}

export const get = (name, query = {}) => replyTo(fetch(`api/${name}?${new URLSearchParams(query)}`));
export const post = (name, fields = {}) =>
  replyTo(fetch(`api/${name}`, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(fields) }));

export let enlarged;

export function enlarge(photo) {
  enlarged = photo;
  Object.assign($("large-photo"), { src: `photo/large/${photo.id}`, alt: photo.path });
  $("large-path").textContent = photo.path;
  $("large").showModal();
}

// Asks for a label until `save` takes it or the user cancels, so that a refused name is not typed twice.
export function askForLabel(title, text, save) {
  const dialog = $("prompt");
  $("prompt-title").textContent = title;
  $("typed").value = text;
  dialog.firstElementChild.onsubmit = async (event) => {
    const typed = $("typed").value;
    if (event.submitter?.value !== "" && !(await save(typed))) askForLabel(title, typed, save);
  };
  dialog.showModal();
  $("typed").select();
}
