// Builds elements and keeps them up to date. A string only ever becomes a text node.

const DRAWN = new Set(["svg", "g", "path", "rect", "text", "title", "defs", "marker"]);
const EVENTS = ["onclick", "onsubmit", "onchange"];

/** `h("td.number", {title}, …children)`. Attributes and children that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = DRAWN.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (EVENTS.includes(name)) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Makes `parent` hold these nodes, keeping those that stay, and so the focus, the selection and what was typed. */
export function patch(parent, nodes) {
  const keyOf = (node) => node.getAttribute?.("data-key");
  const keyed = new Map([...parent.children].filter(keyOf).map((child) => [keyOf(child), child]));
  const wanted = new Set(nodes.map(keyOf));
  for (const [key, child] of keyed) if (!wanted.has(key)) child.remove();
  nodes.forEach((node, place) => {
    const here = parent.childNodes[place] ?? null;
    const old = keyOf(node) ? keyed.get(keyOf(node)) : here && !keyOf(here) && here.nodeName === node.nodeName && here;
    if (old !== here || !old) parent.insertBefore(old || node, here);
    if (old) update(old, node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function update(old, node) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of EVENTS) old[name] = node[name];
  patch(old, [...node.childNodes]);
}
