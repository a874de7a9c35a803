// The review page. The server holds all that matters, so each action is sent and the page is drawn again.

import * as gallery from "./gallery.js";
import { $, askForLabel, counted, element, enlarge, enlarged, get, post, shownLabel, thumbnail } from "./parts.js";

const PAGE = 200;
const DOUBLE_PRESS = 600;
const skipped = new Set();
let overview, question, drawnView;
let label = null;
let count = PAGE;
let work = Promise.resolve();
let waiting = 0;
let answeredAt = -Infinity;

const keyOf = (asked) => asked && [asked.kind, ...asked.shown.map((photo) => photo.id)].join();
const isClass = (each) => !["rejected", "discarded"].includes(each.kind);

// Steps run one after another. The result says whether `step` worked.
function run(step, keepError = false) {
  waiting++;
  showBusy();
  const attempt = (action, before) => action().then(() => true, (error) => (notice("error", before + error.message), false));
  return (work = work.then(async () => {
    if (!keepError) notice("error", "");
    let reply;
    const worked = await attempt(async () => (reply = await step?.()), "");
    const isSaved = typeof reply === "object";
    if (reply?.account) $("account").textContent = reply.account;
    await attempt(draw, isSaved ? "That was saved, but the page could not be drawn again. " : "");
    waiting--;
    showBusy();
    return worked;
  }));
}

const showBusy = () => (document.body.ariaBusy = waiting > 0);

function notice(id, text) {
  $(id).textContent = text;
  $(id).hidden = !text;
}

async function draw() {
  overview = await get("overview", { skipped: skipped.size });
  const own = overview.classes.find((each) => each.label === label) ?? overview.classes[0];
  label = own.label;
  const filters = { ...($("search").value && { search: $("search").value }), ...($("only-added").checked && { added: 1 }) };
  const isFiltered = Object.keys(filters).length > 0;
  const view = JSON.stringify(isFiltered ? filters : label);
  if (view !== drawnView) count = PAGE;
  const { photos, size, ids } = await get("gallery", { label, count, ...filters, ...($("doubtful-first").checked && { doubtful: 1 }) });
  drawSummary();
  drawClasses(isFiltered, view !== drawnView);
  drawQuestion();
  $("label").textContent = isFiltered ? `${counted(size, "photo")} of any class` : shownLabel(own.label);
  $("rename").disabled = $("merge").disabled = isFiltered || !["named", "unnamed"].includes(own.kind);
  $("split").disabled = isFiltered || !isClass(own) || size < 2;
  $("more").hidden = size <= count;
  gallery.show(photos, ids, view === drawnView, isFiltered);
  if (view !== drawnView) document.querySelector("main").scrollTop = 0;
  drawnView = view;
}

function drawSummary() {
  document.title = `${overview.title}: comex-fast review`;
  $("title").textContent = overview.title;
  $("settled").value = 1 - overview.doubtful / overview.photos;
  $("doubt").textContent = `${overview.doubtful.toLocaleString("en")} of ${counted(overview.photos, "photo")} in doubt`;
  $("unapplied").textContent = overview.unapplied ? `${counted(overview.unapplied, "label")} to refine` : "";
  Object.assign($("undo"), { disabled: !overview.undo, title: overview.undo ? `Undo ${overview.undo}` : "" });
  Object.assign($("redo"), { disabled: !overview.redo, title: overview.redo ? `Redo ${overview.redo}` : "" });
  $("followed").textContent = overview.followed ? `${counted(overview.followed, "other photo")} followed` : "";
  $("followers").replaceChildren(...overview.followers.map((photo) => enlargeable(photo, "")));
  $("take-back").hidden = !overview.followed;
  notice("problems", overview.problems.join("\n"));
  $("removed").hidden = !overview.removed;
  $("removed-text").textContent = `A CSV file was saved from an older copy, which differs in ${counted(overview.removed, "answer")}.`;
  $("missing").hidden = !overview.missing;
  $("missing-text").textContent = `${overview.missing}.`;
  $("added-filter").hidden = !overview.added;
}

const enlargeable = (photo, className) => element("button", { className, onclick: () => enlarge(photo) }, thumbnail(photo));

function open(other) {
  if (other !== label) gallery.leave();
  label = other;
  $("search").value = "";
  $("only-added").checked = false;
  run();
}

function drawClasses(isFiltered, isNew) {
  const hadFocus = $("classes").contains(document.activeElement);
  const items = overview.classes.map((each) => {
    const doubt = element("small", { title: "In doubt" }, each.doubtful ? `${each.doubtful}?` : "");
    const parts = [element("bdi", {}, shownLabel(each.label)), doubt, element("span", {}, each.size)];
    const own = { className: each.kind, ariaCurrent: !isFiltered && each.label === label, onclick: () => open(each.label) };
    return element("li", {}, element("button", own, ...parts));
  });
  $("classes").replaceChildren(...items);
  const chosen = $("classes").querySelector("[aria-current=true]");
  if (hadFocus) chosen?.focus();
  if (isNew) chosen?.scrollIntoView({ block: "nearest" });
  $("labels").replaceChildren(...overview.classes.filter(isClass).map((each) => element("option", { value: each.label })));
}

function drawQuestion() {
  const before = keyOf(question);
  // A question stays for as long as an answer to it is being typed.
  if (!$("reply").value || !question || question.isAnswered) question = overview.questions.find((each) => !skipped.has(keyOf(each)));
  $("what").hidden = question?.kind !== "what";
  $("same").hidden = question?.kind !== "same";
  $("skip").hidden = !question;
  const left = overview.questions.length;
  const ending = left ? `You have skipped the ${counted(left, "question")} still open.` : "No question is left.";
  $("asked").textContent = { what: "What is this?", same: "Are these two the same?" }[question?.kind] ?? ending;
  $("unskip").hidden = Boolean(question) || !left;
  const now = question?.labels.map(shownLabel).join(" and ");
  $("why").textContent = question ? `Now ${now}. Your answer may settle ${counted(question.photos, "photo")}.` : "";
  $("reply").placeholder = suggestion() || "Its name";
  if (keyOf(question) === before) return;
  $("shown").replaceChildren(
    ...(question?.shown ?? []).map((photo) => enlargeable(photo, "")),
    ...(question?.companions ?? []).map((photo) => enlargeable(photo, "companion")),
  );
}

const suggestion = () => (question && !question.names_cluster ? question.labels[0] : "");

// Every action that changes labels clears the selection, so that the next one cannot take the same photos again.
function act(name, fields, then = (reply) => reply) {
  gallery.select(false);
  return run(() => post(name, fields).then(then));
}

async function answer(reply) {
  const asked = question;
  if (reply === "" || asked.isAnswered) return;
  const typed = $("reply").value;
  $("reply").value = "";
  answeredAt = performance.now();
  asked.isAnswered = true;
  const { labels, names_cluster } = asked;
  const isSaved = await act("answer", { photos: asked.shown.map((photo) => photo.id), labels, names_cluster, reply });
  if (!isSaved) $("reply").value ||= typed;
}

function renameTo(title, text, intent) {
  const old = label;
  askForLabel(title, text, async (name, isConfirmed) => {
    let warning;
    const worked = await run(async () => {
      warning = isConfirmed ? null : (await get("surprise", { label: old, name, ...intent })).text;
      if (warning) return;
      gallery.select(false);
      const reply = await post("rename", { label: old, name });
      label = reply.label;
      return reply;
    });
    return warning || worked;
  });
}

const move = (photos) => askForLabel(`Move ${counted(photos.length, "photo")} to`, "", (to) => act("move", { photos, label: to }));
const discard = (photos) => act("move", { photos, label: "(discard)" });
const prefixed = (word) => (reply) => ({ account: `${word}: ${reply.account}` });

function withEnlarged(action) {
  $("large").close();
  action([enlarged.id]);
}

function withChosen(action) {
  const photos = gallery.chosen();
  if (photos.length) action(photos);
  else notice("error", "Select some photos first.");
}

async function watchRefining(wasRunning) {
  const status = await get("progress").catch((error) => ({ error: error.message }));
  $("refining").hidden = !status.running;
  $("refine").disabled = Boolean(status.running);
  if (status.running) {
    $("progress").value = status.share;
    $("stage").textContent = status.stage;
    setTimeout(watchRefining, 200, true);
  } else if (wasRunning) {
    run(() => {
      if (status.error) throw new Error(status.error);
    });
  }
}

function stepClass(step) {
  const index = overview.classes.findIndex((each) => each.label === label);
  open(overview.classes[index + step]?.label ?? label);
}

const clicks = {
  undo: () => act("undo", {}, prefixed("Undone")),
  redo: () => act("redo", {}, prefixed("Redone")),
  "take-back": () => act("take_back_followers"),
  restore: () => act("restore"),
  accept: () => act("accept_removal"),
  refine: () => run(() => post("refine").then(() => watchRefining(true))),
  help: () => $("keys").showModal(),
  yes: () => answer(true),
  no: () => answer(false),
  skip: () => {
    skipped.add(keyOf(question));
    $("reply").value = "";
    run();
  },
  unskip: () => {
    skipped.clear();
    run();
  },
  rename: () => renameTo(`Name ${label}`, label, {}),
  merge: () => renameTo(`Merge ${label} into`, "", { merge: 1 }),
  split: () => act("split", { label }),
  all: () => gallery.select(true),
  move: () => withChosen(move),
  discard: () => withChosen(discard),
  "large-move": () => withEnlarged(move),
  "large-discard": () => withEnlarged(discard),
  enlarge: gallery.enlargeCurrent,
  more: () => run(() => (count += PAGE)),
};
// The second click of a double click is no action, but Undo and Redo may be clicked quickly.
for (const [id, click] of Object.entries(clicks)) {
  $(id).addEventListener("click", (event) => (event.detail > 1 && !["undo", "redo"].includes(id)) || click());
}
for (const id of ["doubtful-first", "only-added", "search"]) $(id).addEventListener("input", () => run());
for (const control of document.querySelectorAll("[data-key]")) control.ariaKeyShortcuts = control.dataset.key;

$("what").onsubmit = (event) => {
  event.preventDefault();
  // A second Enter must not accept the suggestion for the next question, which nobody has read yet.
  answer($("reply").value || (performance.now() > answeredAt + DOUBLE_PRESS ? suggestion() : ""));
};

$("missing").onsubmit = (event) => {
  event.preventDefault();
  run(() => post("locate", { folder: $("folder").value }));
};

function shortcutOf(key) {
  const place = $("large").open ? $("large") : document;
  const control = [...place.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key);
  // Whether there is something to undo or redo is known only once the actions under way are saved.
  if (waiting && ["undo", "redo"].includes(control?.id)) clicks[control.id]();
  else if (control?.checkVisibility()) control.click();
  else if (place !== document) return;
  else if (key === "q") $("reply").focus();
  else if (key === "[" || key === "]") stepClass(key === "[" ? -1 : 1);
}

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || (event.altKey && !"[]".includes(event.key)) || event.target.closest("#prompt, #keys")) return;
  const isInBox = event.target.matches("input:not([type=checkbox])");
  if (event.key === "Escape") return isInBox ? event.target.blur() : $("large").open || gallery.select(false);
  if (isInBox) return;
  if (!/^([a-z[\]?]|Delete)$/i.test(event.key)) return $("large").open || gallery.press(event);
  event.preventDefault();
  if (!event.repeat) shortcutOf(event.key === "Delete" ? "d" : event.key.toLowerCase());
};

// Another tab, a spreadsheet or a script may have changed the files in the meantime.
window.onfocus = () => run(undefined, true);
run();
watchRefining(false);
