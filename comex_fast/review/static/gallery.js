// The photos of one class: which are selected, and which has the keyboard.

import { $, counted, element, enlarge, shownLabel, thumbnail } from "./parts.js";

const grid = $("photos");
let photos = [];
let allIds = [];
let selected = new Set();
let place = 0;
let anchor = 0;

export const current = () => photos[place];

// With nothing selected, an action takes the photo that has the keyboard.
export const chosen = () => (selected.size ? [...selected] : grid.contains(document.activeElement) ? [current().id] : []);

// Another class is on its way, and a key must not act on this one's photos meanwhile.
export function leave() {
  select(false);
  allIds = [];
  if (grid.contains(document.activeElement)) document.activeElement.blur();
}

// `ids` are those of the whole class, of which `others` are the first.
export function show(others, ids, isSameClass, withLabels) {
  const hadFocus = grid.contains(document.activeElement);
  const kept = new Map([...grid.children].map((tile, index) => [photos[index].id, tile]));
  photos = others;
  allIds = ids;
  selected = new Set(ids.filter((id) => isSameClass && selected.has(id)));
  anchor = place = isSameClass ? Math.max(0, Math.min(place, photos.length - 1)) : 0;
  const tiles = photos.map((photo) => {
    const tile = kept.get(photo.id) ?? element("div", { role: "option" }, thumbnail(photo), element("bdi", {}));
    Object.assign(tile.lastChild, { textContent: shownLabel(photo.label), hidden: !withLabels });
    tile.className = `photo${photo.corrected ? " corrected" : ""}${photo.doubtful ? " doubtful" : ""}`;
    return tile;
  });
  grid.replaceChildren(...tiles);
  mark();
  if (hadFocus) tiles[place]?.focus({ preventScroll: true });
}

export function select(all) {
  selected = new Set(all ? allIds : []);
  mark();
}

export const enlargeCurrent = () => current() && enlarge(current());

export function press(event) {
  const columns = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  const isInside = grid.contains(event.target);
  if (step && photos.length) goTo(isInside ? Math.max(0, Math.min(place + step, photos.length - 1)) : place, event.shiftKey);
  else if (event.key === " " && isInside) toggle();
  else if (event.key === "Enter" && isInside) enlargeCurrent();
  else return;
  event.preventDefault();
}

function goTo(index, extending) {
  place = index;
  if (!extending) anchor = index;
  else photos.slice(Math.min(anchor, index), Math.max(anchor, index) + 1).forEach((photo) => selected.add(photo.id));
  mark();
  grid.children[place].focus();
}

function toggle() {
  if (!selected.delete(current().id)) selected.add(current().id);
  mark();
}

function mark() {
  [...grid.children].forEach((tile, index) => {
    tile.ariaSelected = selected.has(photos[index].id);
    tile.tabIndex = index === place ? 0 : -1;
  });
  $("selected").textContent = selected.size ? `${counted(selected.size, "photo")} selected` : "";
}

grid.onclick = (event) => {
  const index = [...grid.children].indexOf(event.target.closest(".photo"));
  if (index < 0) return;
  goTo(index, event.shiftKey);
  if (!event.shiftKey) toggle();
};
grid.ondblclick = (event) => event.target.closest(".photo") && enlargeCurrent();
