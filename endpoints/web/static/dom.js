// Making and finding elements. A string given here is always text, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** A button that shows one of the icons in base.css. */
export function iconButton(icon, label, onclick) {
  const made = element("button", { type: "button", ariaLabel: label, title: label, onclick });
  made.dataset.icon = icon;
  return made;
}

/** Moves no child that is in its place, so that it keeps its focus, selection and scrolling. */
export function setChildren(parent, children) {
  const staying = new Set(children);
  for (const child of [...parent.childNodes]) if (!staying.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** Leaves equal text alone, which a screen reader would otherwise announce at every poll. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Keeps the choice if it is still there. `options` are [value, label] pairs. */
export function setOptions(select, options) {
  const present = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(present) === JSON.stringify(options)) return;
  const chosen = select.value;
  select.replaceChildren(
    ...options.map(([value, label]) => new Option(label, value, false, value === chosen)),
  );
}

const followedTo = new WeakMap(); // each scroller's scrollTop, while it follows its end

export function showEnd(scroller) {
  scroller.scrollTop = scroller.scrollHeight;
  followedTo.set(scroller, scroller.scrollTop);
}

/** Makes a change, and keeps the end in view unless the reader has scrolled up, however little. */
export function followingEnd(scroller, change) {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  const isAtEnd = scrollHeight - scrollTop - clientHeight < 2; // only scrollTop has fractions
  const follows = isAtEnd || scrollTop >= followedTo.get(scroller);
  change();
  if (follows) showEnd(scroller);
  else followedTo.delete(scroller);
}
