// Letters are shortcuts only when they come alone. Several in a row are a name that missed its box.

const PAUSE = 600;
const TYPING_PAUSE = 2000;
let pending = null;
let typingUntil = 0;

export const isWaiting = () => pending !== null;

// Whether this key is part of such a name. If it is, the shortcut that was waiting is dropped.
export function isTyping(event) {
  const isText = event.key.length === 1 || event.key === "Enter" || event.key === "Backspace";
  if (!isText || !(isWaiting() || event.timeStamp < typingUntil)) return false;
  clearTimeout(pending);
  pending = null;
  typingUntil = event.timeStamp + TYPING_PAUSE;
  return true;
}

export function afterPause(shortcut) {
  pending = setTimeout(() => {
    pending = null;
    shortcut();
  }, PAUSE);
}
