// The review page. The server holds all that matters, so each action is sent and the page is drawn again.

import * as gallery from "./gallery.js";
import { $, askForLabel, counted, element, enlarge, get, post, shownLabel, thumbnail } from "./parts.js";

const PAGE = 200;
const skipped = new Set();
let overview, question, drawnLabel;
let label = null;
let count = PAGE;
let work = Promise.resolve();
let waiting = 0;

const keyOf = (asked) => asked && [asked.kind, ...asked.shown.map((photo) => photo.id)].join();
const isClass = (each) => !["rejected", "discarded"].includes(each.kind);

// Steps run one after another. The result says whether `step` worked.
function run(step, keepError = false) {
  document.body.ariaBusy = ++waiting > 0;
  const attempt = (action) => action().then(() => true, (error) => (notice("error", error.message), false));
  return (work = work.then(async () => {
    if (!keepError) notice("error", "");
    const worked = await attempt(async () => step?.());
    await attempt(draw);
    document.body.ariaBusy = --waiting > 0;
    return worked;
  }));
}

function notice(id, text) {
  $(id).textContent = text;
  $(id).hidden = !text;
}

async function draw() {
  overview = await get("overview", { skipped: skipped.size });
  const own = overview.classes.find((each) => each.label === label) ?? overview.classes[0];
  if (own.label !== drawnLabel) count = PAGE;
  label = own.label;
  const { photos, size } = await get("gallery", { label, count, ...($("doubtful-first").checked && { doubtful: 1 }) });
  drawSummary();
  drawClasses();
  drawQuestion();
  $("label").textContent = shownLabel(label);
  $("rename").disabled = $("merge").disabled = !["named", "unnamed"].includes(own.kind);
  $("split").disabled = !isClass(own) || size < 2;
  $("more").hidden = size <= count;
  gallery.show(photos, label === drawnLabel);
  if (label !== drawnLabel) document.querySelector("main").scrollTop = 0;
  drawnLabel = label;
}

function drawSummary() {
  document.title = `${overview.title}: comex-fast review`;
  $("title").textContent = overview.title;
  $("settled").value = 1 - overview.doubtful / overview.photos;
  $("doubt").textContent = `${overview.doubtful.toLocaleString("en")} of ${counted(overview.photos, "photo")} in doubt`;
  $("unapplied").textContent = overview.unapplied ? `${counted(overview.unapplied, "label")} to refine` : "";
  Object.assign($("undo"), { disabled: !overview.undo, title: overview.undo ? `Undo ${overview.undo}` : "" });
  notice("problems", overview.problems.join("\n"));
  $("removed").hidden = !overview.removed;
  $("removed-text").textContent = `Another program took ${counted(overview.removed, "answer")} out of the CSV files.`;
}

function drawClasses() {
  const hadFocus = $("classes").contains(document.activeElement);
  const items = overview.classes.map((each) => {
    const doubt = element("small", { title: "In doubt" }, each.doubtful ? `${each.doubtful}?` : "");
    const parts = [element("bdi", {}, shownLabel(each.label)), doubt, element("span", {}, each.size)];
    const own = { className: each.kind, ariaCurrent: each.label === label, onclick: () => run(() => (label = each.label)) };
    return element("li", {}, element("button", own, ...parts));
  });
  $("classes").replaceChildren(...items);
  const chosen = $("classes").querySelector("[aria-current=true]");
  if (hadFocus) chosen.focus();
  if (label !== drawnLabel) chosen.scrollIntoView({ block: "nearest" });
  $("labels").replaceChildren(...overview.classes.filter(isClass).map((each) => element("option", { value: each.label })));
}

function drawQuestion() {
  const before = keyOf(question);
  // A question stays for as long as an answer to it is being typed.
  if (!$("reply").value) question = overview.questions.find((each) => !skipped.has(keyOf(each)));
  $("what").hidden = question?.kind !== "what";
  $("same").hidden = question?.kind !== "same";
  $("skip").hidden = !question;
  $("asked").textContent = { what: "What is this?", same: "Are these two the same?" }[question?.kind] ?? "No question is left.";
  const now = question?.labels.map(shownLabel).join(" and ");
  $("why").textContent = question ? `Now ${now}. Your answer may settle ${counted(question.photos, "photo")}.` : "";
  $("reply").placeholder = suggestion() || "Its name";
  if (keyOf(question) === before) return;
  const button = (photo, className) => element("button", { className, onclick: () => enlarge(photo) }, thumbnail(photo));
  $("shown").replaceChildren(
    ...(question?.shown ?? []).map((photo) => button(photo, "")),
    ...(question?.companions ?? []).map((photo) => button(photo, "companion")),
  );
}

const suggestion = () => (question && !question.names_cluster ? question.labels[0] : "");

// While the last answer is being saved, the question on show is that one, so a second press must not count.
function answer(reply) {
  const asked = question;
  if (reply === "" || asked.isAnswered) return;
  asked.isAnswered = true;
  const { labels, names_cluster } = asked;
  run(async () => {
    try {
      await post("answer", { photos: asked.shown.map((photo) => photo.id), labels, names_cluster, reply });
      if ($("reply").value === reply) $("reply").value = "";
    } catch (error) {
      asked.isAnswered = false;
      throw error;
    }
  });
}

function renameTo(title, text) {
  const old = label;
  askForLabel(title, text, (name) => run(async () => ({ label } = await post("rename", { label: old, name }))));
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
  label = overview.classes[index + step]?.label ?? label;
}

const clicks = {
  undo: () => run(() => post("undo")),
  restore: () => run(() => post("restore")),
  accept: () => run(() => post("accept_removal")),
  refine: () => run(() => post("refine").then(() => watchRefining(true))),
  help: () => $("keys").showModal(),
  yes: () => answer(true),
  no: () => answer(false),
  skip: () => {
    skipped.add(keyOf(question));
    $("reply").value = "";
    run();
  },
  rename: () => renameTo(`Name ${label}`, label),
  merge: () => renameTo(`Merge ${label} into`, ""),
  split: () => run(() => post("split", { label })),
  "doubtful-first": () => void run(),
  all: () => gallery.select(true),
  move: () =>
    withChosen((photos) =>
      askForLabel(`Move ${counted(photos.length, "photo")} to`, "", (to) => run(() => post("move", { photos, label: to }))),
    ),
  discard: () => withChosen((photos) => run(() => post("move", { photos, label: "(discard)" }))),
  enlarge: () => gallery.current() && enlarge(gallery.current()),
  more: () => run(() => (count += PAGE)),
};
for (const [id, click] of Object.entries(clicks)) $(id).addEventListener("click", click);
for (const control of document.querySelectorAll("[data-key]")) control.ariaKeyShortcuts = control.dataset.key;

$("what").onsubmit = (event) => {
  event.preventDefault();
  answer($("reply").value || suggestion());
};

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.target.closest("dialog")) return;
  if (event.key === "Escape") return event.target === $("reply") ? $("reply").blur() : gallery.select(false);
  if (event.target === $("reply")) return;
  const key = event.key === "Delete" ? "d" : event.key.toLowerCase();
  const control = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key);
  if (control?.checkVisibility()) control.click();
  else if (key === "q") $("reply").focus();
  else if (key === "[" || key === "]") run(() => stepClass(key === "[" ? -1 : 1));
  else return gallery.press(event);
  event.preventDefault();
};

// Another tab, a spreadsheet or a script may have changed the files in the meantime.
window.onfocus = () => run(undefined, true);
run();
watchRefining(false);
